"""KITTI as downloaded, and its layout with other classes, as CVAT and Datumaro export it."""

from pathlib import Path

from sunet.data.formats.base import Format, split_folders
from sunet.data.formats.cityscapes import own_label_map, read_street_scenes
from sunet.data.formats.pairing import label_files_in, pair_files
from sunet.data.records import Dataset, ReadOptions
from sunet.utils.errors import name_some
from sunet.utils.problems import refusal


class Kitti(Format):
    name = "kitti"
    expects = "image_2/ and instance/"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return bool(
            (path / "image_2").is_dir()
            or any(path.glob("instance/*_10.png"))
            or (options.images and (path / "instance").is_dir())
            or (_exported_subsets(path) and not split_folders(path))
        )

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        subsets = _exported_subsets(path)
        if len(subsets) > 1:
            raise refusal(path, "holds several subsets", f"Name one: {name_some(subsets)}")
        return {"train": subsets[0] if subsets else path}

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        pairs = pair_files(
            label_files_in(path / "instance", {".png"}),
            options.images or path / "image_2",
            with_unlabelled=not options.images,
        )
        label_map = own_label_map(path) or own_label_map(path.absolute().parent)
        return read_street_scenes(path, self.name, pairs, _unpack, label_map, options)


def _exported_subsets(path: Path) -> list[Path]:
    """An export has its class list at the top, and its files in a folder such as default/."""
    is_export = (path / "label_colors.txt").is_file()
    return sorted(folder.parent for folder in path.glob("*/instance")) if is_export else []


def _unpack(value: int) -> tuple[int, int | None]:
    """A value is label × 256 + instance, with instance 0 for stuff and crowds."""
    return value // 256, value % 256 or None
