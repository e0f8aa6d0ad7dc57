import pytest
from PIL import Image

from tests.inference.color_model import lawn, write_video


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for shift, name in enumerate(("a.png", "é b.png")):
        Image.fromarray(lawn(shift)).save(folder / name)
    return folder


@pytest.fixture
def mixed(photos):
    """Six pictures: two photos, two pages and two frames."""
    first, second = (Image.fromarray(lawn(shift)) for shift in (5, 6))
    first.save(photos / "stack.tif", save_all=True, append_images=[second])
    write_video(photos / "clip.mp4", 2)
    return photos
