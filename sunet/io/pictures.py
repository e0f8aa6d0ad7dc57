"""Pictures from files, PIL images and arrays, as a viewer shows them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sunet.io import tiff
from sunet.io.depth import to_eight_bits
from sunet.io.files import replacing
from sunet.utils.errors import InputError
from sunet.utils.problems import refusal

logger = logging.getLogger(__name__)

MAX_PIXELS = 160_000_000
PICTURE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"}
    | {".webp", ".ppm", ".pgm", ".gif", ".avif"}
)

Picture = str | PathLike | Image.Image | np.ndarray


class Header(NamedTuple):
    """What a picture's file says of it. `orientation` is EXIF's, where 1 is upright."""

    stored_size: tuple[int, int]
    orientation: int
    pages: int

    @property
    def size(self) -> tuple[int, int]:
        """Height and width as a viewer shows them."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


def check_pixel_limit(height: int, width: int, source: str | PathLike) -> None:
    if height * width > MAX_PIXELS:
        cause = f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels"
        raise refusal(source, cause, "Scale it down or cut it into tiles")


@contextmanager
def open_image(path: str | PathLike, content: IO[bytes] | None = None) -> Iterator[Image.Image]:
    """`Image.open`, with errors that name the file. Size is checked before anything is decoded."""
    try:
        with Image.open(content or path) as image:
            check_pixel_limit(image.height, image.width, path)
            yield image
    except Image.DecompressionBombError:
        raise refusal(path, f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise refusal(path, "not a picture, or a damaged one", "Replace or remove it") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        cause = getattr(error, "strerror", None) or error
        raise refusal(path, f"cannot be read ({cause})", "Restore or replace it") from None


def read_header(path: str | PathLike) -> Header:
    """Decodes no pixels."""
    if tiff.is_tiff(path):
        first, *others = tiff.list_pictures(path)
        check_pixel_limit(first.height, first.width, path)
        return Header((first.height, first.width), first.orientation, 1 + len(others))
    with open_image(path) as image:
        return Header((image.height, image.width), _orientation(image), 1)


def page_count(path: str | PathLike) -> int:
    """How many pictures a TIFF holds. Any other file holds one."""
    return len(tiff.list_pictures(path)) if tiff.is_tiff(path) else 1


def read_picture(picture: Picture, page: int = 0, *, as_stored: bool = False) -> np.ndarray:
    """(H, W, 3) uint8 RGB, from any depth and any number of bands.

    Args:
        picture: a file, a PIL image, or an (H, W) or (H, W, C) array of numbers.
        page: which of a TIFF's `page_count` pictures.
        as_stored: do not turn the picture as its EXIF tag says.
    """
    if isinstance(picture, np.ndarray):
        return _to_rgb(_checked(picture), has_alpha=picture.shape[2:] == (4,))
    if isinstance(picture, Image.Image):
        check_pixel_limit(picture.height, picture.width, "the image")
        rgb, orientation = _from_pillow(picture), _orientation(picture)
    elif not isinstance(picture, str | PathLike):
        raise InputError(f"expected a path, a PIL image or an array, not {type(picture).__name__}")
    elif tiff.is_tiff(picture):
        rgb, orientation = _from_tiff(picture, tiff.list_pictures(picture)[page])
    else:
        with open_image(picture) as image:
            rgb, orientation = _from_file(picture, image), _orientation(image)
    return rgb if as_stored else _turned(rgb, orientation)


def _checked(array: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, C) -> (H, W, C)."""
    has_bands = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= tiff.MOST_BANDS)
    if array.dtype.kind not in "buif" or not has_bands or not array.size:
        raise InputError(
            f"expected an H×W×3 RGB or an H×W array, not {array.dtype} of shape {array.shape}"
        )
    check_pixel_limit(array.shape[0], array.shape[1], "the array")
    return np.atleast_3d(array)


def _from_tiff(path: str | PathLike, picture: tiff.TiffPicture) -> tuple[np.ndarray, int]:
    """The RGB pixels, and the orientation that is still to be applied."""
    check_pixel_limit(picture.height, picture.width, path)
    if picture.is_plain:
        return _to_rgb(tiff.read_bands(path, picture), picture.has_alpha), picture.orientation
    with open_image(path) as image:
        image.seek(picture.pages[0])
        return _from_pillow(image), 1  # Pillow turns a TIFF as it decodes it


def _from_file(path: str | PathLike, image: Image.Image) -> np.ndarray:
    if image.format != "PNG" or not any(";16" in str(tile[3]) for tile in image.tile):  # type: ignore[attr-defined]
        return _from_pillow(image)
    # Of a 16-bit colour PNG, Pillow keeps only the high bytes.
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
    bgr = cv2.imdecode(np.fromfile(path, dtype=np.uint8), flags)
    if bgr is None:
        raise refusal(path, "a damaged PNG", "Restore or replace it")
    return _to_rgb(np.atleast_3d(bgr)[:, :, ::-1], has_alpha=False)


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip
        return _to_rgb(np.atleast_3d(np.asarray(image)), has_alpha=False)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _to_rgb(bands: np.ndarray, has_alpha: bool) -> np.ndarray:
    """(H, W, C) numbers -> (H, W, 3) uint8."""
    count = bands.shape[2]
    # In deep pictures a fourth band is more often infrared than opacity, whatever its tag says.
    if has_alpha and count in (2, 4) and bands.dtype == np.uint8:
        return _from_pillow(Image.fromarray(bands))
    if count > 3:
        _tell_of_unused_bands()
    pixels = to_eight_bits(bands[:, :, :3])
    if count == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return np.pad(pixels, [(0, 0), (0, 0), (0, 1)]) if count == 2 else np.ascontiguousarray(pixels)


@cache  # so that it is said once
def _tell_of_unused_bands() -> None:
    logger.warning("Of pictures with more than three bands, the first three are read")


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and "exif" not in image.info:
        return 1  # Pillow would decode the whole file in search of a tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def _turned(rgb: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 5 to 8 are 1 to 4 after a transposition."""
    if orientation not in range(2, 9):
        return rgb
    rgb = rgb.swapaxes(0, 1) if orientation > 4 else rgb
    return np.ascontiguousarray(np.flip(rgb, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]))


def find_files(folder: Path, suffixes: frozenset[str] = PICTURE_SUFFIXES) -> list[Path]:
    """Files at any depth, sorted. Hidden ones, such as macOS's `._*` twins, are left out."""
    found = []
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
                found += find_files(entry, suffixes)
        elif entry.suffix.lower() in suffixes:
            found.append(entry)
    return found


def write_picture(path: Path, rgb: np.ndarray) -> None:
    """Save (H, W, 3) uint8 in the format that the suffix names."""
    if not cv2.haveImageWriter(f"picture{path.suffix}"):
        raise InputError(f"{path}: unknown picture format; use .png or .jpg")
    _, encoded = cv2.imencode(path.suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    with replacing(path) as file:
        file.write(encoded.data)
