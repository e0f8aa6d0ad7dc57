"""Pictures from files, PIL images and arrays, as a viewer shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sunet.io.files import replacing
from sunet.utils.errors import InputError

MAX_PIXELS = 160_000_000
PICTURE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".png",
        ".bmp",
        ".tif",
        ".tiff",
        ".webp",
        ".ppm",
        ".pgm",
        ".jfif",
        ".gif",
        ".avif",
    }
)

Picture = str | PathLike | Image.Image | np.ndarray


def check_pixel_limit(height: int, width: int, source: object) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{source}: {width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles"
        )


@contextmanager
def open_image(path: str | PathLike, content: IO[bytes] | None = None) -> Iterator[Image.Image]:
    """`Image.open`, with errors that name the file. Size is checked before anything is decoded."""
    try:
        with Image.open(content or path) as image:
            check_pixel_limit(image.height, image.width, path)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not a picture, or a damaged one. Replace or remove it") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({cause}). Restore or replace it") from None


def picture_size(path: str | PathLike) -> tuple[int, int]:
    """Height and width after EXIF rotation, from the file's header alone."""
    with open_image(path) as image:
        # Pillow turns a TIFF itself, and would decode a whole PNG in search of EXIF data.
        has_exif = "exif" in image.info if image.format == "PNG" else image.format != "TIFF"
        turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def read_picture(picture: Picture) -> np.ndarray:
    """(H, W, 3) uint8 RGB. Arrays are uint8 or uint16, and grey, RGB or RGBA."""
    if isinstance(picture, str | PathLike):
        with open_image(picture) as image:
            return _as_shown(image)
    if isinstance(picture, Image.Image):
        check_pixel_limit(picture.height, picture.width, "the image")
        return _as_shown(picture)
    if not isinstance(picture, np.ndarray):
        raise InputError(f"expected a path, a PIL image or an array, not {type(picture).__name__}")
    channels_known = picture.ndim >= 2 and picture.shape[2:] in ((), (1,), (3,), (4,))
    if picture.dtype not in (np.uint8, np.uint16) or not channels_known or not picture.size:
        raise InputError(
            f"expected an H×W×3 uint8 RGB array, not {picture.dtype} of shape {picture.shape}"
        )
    check_pixel_limit(picture.shape[0], picture.shape[1], "the array")
    if picture.dtype == np.uint16:
        picture = (picture >> 8).astype(np.uint8)
    if picture.shape[2:] == (3,):
        return picture
    return _as_shown(Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture))


def _as_shown(image: Image.Image) -> np.ndarray:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip, not scale
        values = np.asarray(image)
        fitting = (white for white in (1, 255) if values.max() <= white)
        white = 65535 if ";16" in image.mode else next(fitting, 65535)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def find_files(folder: Path, suffixes: frozenset[str] = PICTURE_SUFFIXES) -> list[Path]:
    """Files at any depth, sorted. Hidden ones, such as macOS's `._*` twins, are left out."""
    found = []
    for entry in sorted(folder.iterdir()):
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
