"""From any form of MODEL to a file on this machine."""

import hashlib
import re
import urllib.request
from http.client import HTTPException
from os import PathLike
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from detectron2.utils.file_io import Detectron2Handler, PathManager
from filelock import FileLock
from iopath.common.file_io import get_cache_dir
from tqdm import tqdm

from sunet.io.files import replacing
from sunet.utils.errors import InputError

FINAL, BEST = "model_final.pth", "model_best.pth"
COCO = "coco"
COCO_URL = (
    "detectron2://COCO-PanopticSegmentation/panoptic_fpn_R_50_3x/139514569/model_final_c10459.pkl"
)
PATIENCE = 60  # seconds for which a server may be silent
DAY = 24 * 60 * 60


def locate(model: str | PathLike) -> Path:
    """A file, a run's folder, a URL, `hf://OWNER/REPO/FILE` or `coco`. Downloads are kept."""
    name = str(model)
    if is_coco(model):
        name = COCO_URL
    name = re.sub("^detectron2://", Detectron2Handler.S3_DETECTRON2_PREFIX, name)
    if name.startswith(("http://", "https://")):
        return _download(name)
    if name.startswith("hf://"):
        if not (parts := re.fullmatch(r"hf://([^/]+/[^/]+)/(.+)", name)):
            raise InputError(f"{name}: expected hf://OWNER/REPO/FILE")
        return from_hub(parts[1], parts[2])
    # Users may have taught Detectron2 further schemes, such as s3://.
    path = Path(PathManager.get_local_path(name) if "://" in name else name).expanduser()
    if path.is_dir():
        for file in (path / FINAL, path / BEST, *reversed(numbered_checkpoints(path))):
            if file.is_file():
                return file
        raise InputError(f"{path}: a folder without {FINAL} or any other checkpoint")
    if not path.is_file():
        raise InputError(f"{name}: no such weights file")
    return path


def is_coco(model: str | PathLike) -> bool:
    """A run's folder of that name goes first, but not a folder of COCO's pictures."""
    return model == COCO and not (Path(COCO).is_file() or any(Path(COCO).glob("model_*.pth")))


def numbered_checkpoints(folder: Path) -> list[Path]:
    """A run's periodic checkpoints, oldest first."""
    files = (file for file in folder.glob("model_*.pth") if re.fullmatch(r"model_\d+", file.stem))
    return sorted(files, key=lambda file: int(file.stem.removeprefix("model_")))


def from_hub(repository: str, file: str) -> Path:
    import huggingface_hub  # It is slow to import, and most commands do without.
    from huggingface_hub import constants

    # Behind a mirror, people set this to decades. Its HTTP client overflows beyond 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, DAY)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except huggingface_hub.errors.HFValidationError as error:
        raise InputError(f"{repository}: not a name on Hugging Face ({error})") from None
    except OSError as error:
        raise InputError(
            f"{repository}: {file} cannot be fetched from Hugging Face ({type(error).__name__}). "
            "Check the name and the network, or give a file instead"
        ) from None


def forget_download(path: Path) -> None:
    """Delete a file if it is one that we fetched, so that the next attempt fetches it again."""
    if path.is_relative_to(_cache()):
        path.unlink(missing_ok=True)


def _cache() -> Path:
    return Path(get_cache_dir(), "sunet")


def _download(url: str) -> Path:
    name = PurePosixPath(urlsplit(url).path).name.lstrip(".") or "model"
    path = _cache() / hashlib.sha256(url.encode()).hexdigest()[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):  # The other processes of a run wait for the first.
        if not path.is_file():
            try:
                _fetch(url, path)
            except (OSError, ValueError, HTTPException) as error:
                cause = getattr(error, "reason", error)
                raise InputError(f"{url}: cannot be downloaded ({cause})") from None
    return path


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=PATIENCE) as response, replacing(path) as file:
        with tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True) as progress:
            while chunk := response.read(2**20):
                progress.update(file.write(chunk))
        if response.length:
            raise HTTPException(f"the connection closed with {response.length:,} bytes to go")
