"""TIFF files as microscopes and satellites write them: any depth, any bands, many pages."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from sunet.utils.errors import InputError
from sunet.utils.problems import refusal

MOST_BANDS = 16  # a longer last axis of an array is not taken for bands


class TiffPicture(NamedTuple):
    """One of the pictures in a file.

    Attributes:
        pages: the file's pages that hold it. ImageJ and OME give each band a page of its own.
        orientation: as in EXIF.
        is_plain: whether its numbers are brightnesses, and not palette indices or inks.
        has_alpha: whether its last band is marked as opacity.
    """

    pages: tuple[int, ...]
    height: int
    width: int
    orientation: int
    is_plain: bool
    has_alpha: bool


def is_tiff(path: str | PathLike) -> bool:
    """By the first bytes, since suffixes are often wrong."""
    try:
        with Path(path).open("rb") as file:
            return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    except OSError:  # whoever opens it next says why
        return False


def list_pictures(path: str | PathLike) -> tuple[TiffPicture, ...]:
    """From the tags alone. Thumbnails, overviews and transparency masks are left out."""
    status = Path(path).stat()
    return _list_pictures(str(path), (status.st_ino, status.st_mtime_ns, status.st_size))


def read_bands(path: str | PathLike, picture: TiffPicture) -> np.ndarray:
    """(H, W, C) the stored numbers. Those that GDAL marks as "no data" become NaN."""
    with _opened(path) as file:
        if _holds_bands_last(file):
            return file.series[0].asarray()
        pages: list[Any] = [file.pages[number].aspage() for number in picture.pages[:3]]
        ends = (sum(part) for page in pages for part in zip(page.dataoffsets, page.databytecounts))
        if max(ends, default=0) > file.filehandle.size:  # tifffile would fill the rest with black
            raise refusal(path, "is truncated", "Restore or replace it")
        # With `squeeze` off, the axes are planes, depth, height, width and samples.
        stored = [page.asarray(squeeze=False)[:, 0] for page in pages]
        planes = [plane for page in stored for plane in page]
        bands = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        if "GDAL_NODATA" in pages[0].tags and bands.dtype != np.uint8:
            return np.where(bands == pages[0].nodata, np.float32("nan"), bands)
        return bands


@lru_cache(maxsize=8)  # a stack is read page by page, and listing it takes as long as it has pages
def _list_pictures(path: str, version: tuple[int, ...]) -> tuple[TiffPicture, ...]:
    with _opened(path) as file:
        if not file.pages:
            raise refusal(path, "holds no picture, or a damaged one", "Replace or remove it")
        if _holds_bands_last(file):
            height, width, _ = file.series[0].shape
            return (TiffPicture((0,), height, width, 1, is_plain=True, has_alpha=False),)
        pages = [page.aspage() for page in file.pages]
        full = [n for n, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]
        series = file.series[0] if file.is_imagej or file.is_ome else None
        bands = series.shape[-3] if series and series.axes.endswith("CYX") else 1
        groups = [tuple(full[start : start + bands]) for start in range(0, len(full), bands)]
        return tuple(_describe(pages[group[0]], group) for group in groups)


def _describe(page: Any, pages: tuple[int, ...]) -> TiffPicture:
    plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    return TiffPicture(
        pages,
        page.imagelength,
        page.imagewidth,
        int(page.tags.valueof("Orientation", 1)),
        is_plain=plain and page.bitspersample > 1,
        has_alpha=len(page.extrasamples) == 1 and bool(page.extrasamples[0]),
    )


def _holds_bands_last(file: tifffile.TiffFile) -> bool:
    """tifffile stores an (H, W, C) array of other than 3 or 4 bands as H pages of W×C."""
    if not file.is_shaped or file.series[0].axes != "QYX":
        return False
    return file.series[0].shape[2] <= MOST_BANDS < file.series[0].shape[0]


@contextmanager
def _opened(path: str | PathLike) -> Iterator[tifffile.TiffFile]:
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, struct.error) as error:  # RuntimeError: the codecs
        raise refusal(path, f"cannot be read ({error})", "Restore or replace it") from None
