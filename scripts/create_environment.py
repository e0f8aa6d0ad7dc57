"""Build a conda environment from environment.yml with py-rattler, so that users need no conda."""

import asyncio
import platform
import sys
from pathlib import Path

import rattler
import yaml


def with_build(machine: list[rattler.GenericVirtualPackage], specs: list[str]) -> list[str]:
    """Ask for Detectron2's CUDA build beside a driver for CUDA 12 or later, and else for the other.

    The two share a build number, so the solver would take whichever was uploaded last.
    """
    drivers = [package.version for package in machine if package.name.normalized == "__cuda"]
    build = "cuda*" if drivers and drivers[0] >= rattler.Version("12") else "cpu*"
    return [f"{spec} {build}" if spec.startswith("detectron2 ") else spec for spec in specs]


async def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text(encoding="utf-8"))
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    specs = [spec for spec in environment["dependencies"] if on_x86 or "mkl" not in spec]
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    specs = with_build([package.into_generic() for package in machine], specs)
    packages = await rattler.solve(environment["channels"], specs, virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]).resolve()))
