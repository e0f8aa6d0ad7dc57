import contextlib
import io
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from sunet.cli import main
from sunet.demo.scenes import write_scenes
from sunet.utils.system import core_count

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
if WORKERS > 1:  # Threads that share a core slow each other down a lot.
    os.environ["OMP_NUM_THREADS"] = str(max(core_count() // WORKERS, 1))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The first worker trains the demo, while the last begins with tests that do without it."""
    items.sort(key=lambda item: "demo" not in item.fixturenames)


def run_command(*arguments, entry=main):
    """Run a command in this process. `error` is its exit message, or None if it succeeded."""
    out, err, error = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            entry([str(argument) for argument in arguments])
        except SystemExit as stop:
            error = str(stop.code)
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), error=error)


@pytest.fixture(scope="session")
def attempt():
    return run_command


@pytest.fixture(scope="session")
def run():
    def run_successfully(*arguments, **options):
        result = run_command(*arguments, **options)
        assert result.error is None, result.out + result.err + result.error
        return result

    return run_successfully


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    """Each kind of device that this machine has."""
    return request.param


@pytest.fixture(scope="session")
def real():
    """The folder with kitti/, coco/ and labels/."""
    folder = Path(os.environ.get("SUNET_TEST_DATA", "missing"))
    if not (folder / "kitti").is_dir():
        pytest.skip("SUNET_TEST_DATA does not point at the real images")
    return folder.resolve()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small Cityscapes tree, with a dot in its path."""
    root = tmp_path_factory.mktemp("v1.0") / "cityscapes"
    write_scenes(root, "train", 6)
    write_scenes(root, "val", 4)
    return root


@pytest.fixture(scope="session")
def demo(tmp_path_factory, run):
    """The folder of a whole `sunet demo`. SUNET_TEST_DEMO may name a finished one, to save time."""
    if finished := os.environ.get("SUNET_TEST_DEMO"):
        return Path(finished)
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if WORKERS > 1 else own) / "demo"  # The workers share one.
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "pictures").exists():
            run("demo", "--out", folder)
    return folder


@pytest.fixture(scope="session")
def checkpoint(demo):
    """A small model that really finds things and stuff in the synthetic scenes."""
    return demo / "model_final.pth"


@pytest.fixture(scope="session")
def scene(scenes):
    return sorted((scenes / "leftImg8bit" / "val").rglob("*.png"))[0]
