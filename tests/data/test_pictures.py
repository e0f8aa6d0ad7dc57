"""Deep pictures, bands and pages."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sunet.io.pictures import page_count, read_header, read_picture
from sunet.utils.errors import InputError

RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)
COLOURS = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


def differs_by(picture, expected):
    return np.abs(picture.astype(int) - np.atleast_3d(expected)).max()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("u2", 100, 600), ("u2", 7800, 8200), ("i2", -300, 900), ("f4", 293, 310), ("f8", 0, 1e-6)],
)
def test_a_narrow_range_is_stretched_despite_an_outlier(tmp_path, dtype, low, high):
    values = (low + RAMP * (high - low)).astype(dtype)
    values[-1, -1] = 30000
    if dtype[0] == "f":
        values[0, :3] = np.nan, -np.inf, np.nan
    tifffile.imwrite(tmp_path / "a.tif", values, compression="lzw")
    assert differs_by(read_picture(tmp_path / "a.tif"), 255 * RAMP) < 2
    assert np.array_equal(read_picture(values), read_picture(tmp_path / "a.tif"))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_twelve_bit_colour_keeps_its_colours(tmp_path, suffix):
    rgb = np.dstack([RAMP, RAMP / 2, 1 - RAMP])
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), (rgb[..., ::-1] * 4000).astype("u2"))
    assert differs_by(read_picture(tmp_path / f"a.{suffix}"), 255 * rgb) < 2


@pytest.mark.parametrize(
    ("factor", "dtype"),
    [(16, "u2"), (4095 / 255, "u2"), (4, "u2"), (257, "u2"), (1 / 255, "f4"), (1, "f8"), (1, "i8")],
)
def test_eight_bit_values_stored_more_deeply_come_back_exactly(factor, dtype):
    dim = COLOURS // 4 + 7
    assert np.array_equal(read_picture((dim * float(factor)).astype(dtype)), dim)


def test_no_data_does_not_flatten_the_rest(tmp_path):
    values = (1000 + 50 * RAMP).astype("f4")
    values[:, :8] = -9999
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    picture = read_picture(tmp_path / "a.tif")
    assert not picture[:, :8].any() and differs_by(picture[:, 8:], 255 * RAMP[:, 8:]) < 2


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ((0, 1, 2), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
        ((2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
        ((0, 1, 2), {}),
    ],
)
def test_the_first_three_bands_are_read(tmp_path, axes, options):
    bands = np.dstack([COLOURS, 255 - COLOURS[..., :2]]).astype("u2") * 257
    tifffile.imwrite(tmp_path / "a.tif", bands.transpose(axes), **options)
    assert (page_count(tmp_path / "a.tif"), read_header(tmp_path / "a.tif").size) == (1, (48, 64))
    assert np.array_equal(read_picture(tmp_path / "a.tif"), COLOURS)


@pytest.mark.parametrize("mode", ["L", "P", "CMYK"])
def test_each_page_is_a_picture(tmp_path, mode):
    pages = [Image.fromarray(np.roll(COLOURS, n, 1)).convert(mode) for n in range(3)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    assert page_count(tmp_path / "a.tif") == 3
    for number, page in enumerate(pages):
        assert np.array_equal(read_picture(tmp_path / "a.tif", number), page.convert("RGB"))


def test_overviews_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(COLOURS)
        file.write(COLOURS[::2, ::2], subfiletype=1)
    assert page_count(tmp_path / "a.tif") == 1


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_turns_as_pillow_does(tmp_path, suffix):
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[274] = orientation
        Image.fromarray(COLOURS).save(path, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
        assert np.array_equal(read_picture(path), expected)
        assert read_header(path).size == expected.shape[:2]
        assert np.array_equal(read_picture(path, as_stored=True), COLOURS)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
@pytest.mark.parametrize("length", [6, 40, 2000])
def test_a_truncated_tiff_is_named(tmp_path, compression, length):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, COLOURS.astype("u2"), compression=compression)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.tif"):
        read_picture(path)
