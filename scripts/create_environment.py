"""Build a conda environment from environment.yml with py-rattler, so that users need no conda."""

import asyncio
import platform
import sys
from pathlib import Path

import rattler
import yaml


async def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text(encoding="utf-8"))
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    specs = [spec for spec in environment["dependencies"] if on_x86 or "mkl" not in spec]
    # The virtual packages tell the solver about this machine: it picks CUDA builds beside a GPU.
    packages = await rattler.solve(
        environment["channels"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]).resolve()))
