"""From what the user typed, a registered name, a JSON or a folder, to a `Dataset`."""

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sunet.data.formats.benchmarks import apply_benchmark_rules, find_vistas_json
from sunet.data.formats.cityscapes import read_cityscapes, read_kitti
from sunet.data.formats.coco_instances import read_coco_instances
from sunet.data.formats.coco_panoptic import read_coco_panoptic
from sunet.data.formats.labelme import read_labelme
from sunet.data.formats.viper import read_viper
from sunet.data.records import Dataset, ReadOptions
from sunet.io.coco_panoptic import is_prediction_file
from sunet.io.files import read_json
from sunet.utils.errors import InputError, name_some

FOLDER_READERS: list[Callable[[Path, ReadOptions], Dataset | None]] = [
    read_cityscapes,
    read_kitti,
    read_viper,
]


def open_dataset(name: str, options: ReadOptions | None = None) -> Dataset:
    dataset = find_dataset(name, options or ReadOptions())
    if dataset is None:
        raise InputError(
            f"{name}: not a data set. Expected a COCO JSON, or a folder in a layout of docs/data.md"
            if Path(name).exists()
            else f"{name}: no such file, folder or registered data set"
        )
    if not dataset.records and not dataset.problems:
        raise InputError(f"{name}: the data set has no images")
    return dataset


def find_dataset(name: str, options: ReadOptions) -> Dataset | None:
    """Like `open_dataset`, but None for a name that stands for no data set."""
    path = resolve(name)
    if options.images and not options.images.is_dir():
        raise InputError(f"{options.images}: no such folder of images")
    if path.is_dir():
        dataset = _read_folder(path, options)
    elif path.suffix.lower() == ".json":
        dataset = read_json_dataset(path, options)
    else:
        dataset = None if path.exists() else _read_registered(name, options)
    return dataset and replace(dataset, name=name)


def own_validation_split(dataset: Dataset, options: ReadOptions) -> Dataset | None:
    """The labelled validation split of the folder that `dataset` is the training split of."""
    one_file = dataset.kind != "wilddash" and not resolve(dataset.name).is_dir()
    if one_file or dataset.layout == "labelme":
        return None
    other = find_dataset(dataset.name, replace(options, split="val"))
    ours, theirs = (
        {r["pan_seg_file_name"] for r in d.records} - {None} if d else set()
        for d in (dataset, other)
    )
    return other if theirs and not theirs & ours else None


def resolve(name: str) -> Path:
    """A relative path that does not exist is also sought under $DETECTRON2_DATASETS."""
    path = Path(name).expanduser()
    under_root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / path
    return under_root if under_root.exists() and not path.exists() else path


def read_json_dataset(path: Path, options: ReadOptions, png_folder: Path | None = None) -> Dataset:
    """A COCO panoptic or instances file."""
    with parsed_coco(path) as (content, is_panoptic):
        if is_panoptic:
            dataset = read_coco_panoptic(path, content, options, png_folder=png_folder)
            return apply_benchmark_rules(dataset, options)
        return read_coco_instances(path, content, options)


@contextmanager
def parsed_coco(path: Path) -> Iterator[tuple[dict[str, Any], bool]]:
    """The file's content, and whether it is panoptic. Malformed entries raise `InputError`."""
    with _garbage_collector_paused():
        content = read_json(path)
        if isinstance(content, dict) and "shapes" in content:
            raise InputError(f"{path}: one labelme file, not a data set. Give its folder")
        if not isinstance(content, dict) or not {"images", "annotations"} & content.keys():
            kind = (
                "a bare list, such as detection results" if isinstance(content, list) else "a JSON"
            )
            raise InputError(
                f"{path}: {kind} with no `images`, `annotations` or segments; not COCO"
            )
        try:
            annotations = content.get("annotations") or []
            is_panoptic = not annotations or any("segments_info" in a for a in annotations)
            if not is_panoptic and not any(a.get("segmentation") for a in annotations):
                raise InputError(
                    f"{path}: has no segments, only boxes or captions. Export polygons or masks"
                )
            yield content, is_panoptic
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{path}: an entry lacks the field {error}. Add it") from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(
                f"{path}: a field is not of the type that COCO has ({error})"
            ) from None


def _read_folder(folder: Path, options: ReadOptions) -> Dataset | None:
    # Resolved only where needed: a link's own name may be what tells the layout.
    folder = folder.resolve() if folder.name in ("", "..") else folder
    for reader in FOLDER_READERS:
        if dataset := reader(folder, options):
            return dataset
    if vistas := find_vistas_json(folder, options):
        return read_json_dataset(vistas, options)
    listed = [
        file
        for place in (folder, folder / "annotations")
        for file in sorted(place.glob("*.json"))
        if not file.name.startswith(".") and not is_prediction_file(file)
    ]
    files = [file for file in listed if re.search("panoptic|instances|annotations", file.name)]
    if not files:
        if dataset := read_labelme(folder, options):
            return dataset
        files = [file for file in listed if b'"annotations"' in file.read_bytes()]
    for word in ("panoptic", options.split):
        files = [file for file in files if word in file.name] or files
    if len(files) > 1:
        raise InputError(f"{folder}: holds several label files. Name one: {name_some(files)}")
    return read_json_dataset(files[0], options) if files else None


def _read_registered(name: str, options: ReadOptions) -> Dataset | None:
    """Read the original files of a registered set. Detectron2's prepared ones are not needed."""
    from sunet.data.registry import find_registered  # imports torch, which paths do without

    found = find_registered(name)
    if found is None or isinstance(found, Dataset):
        return found
    if found.json_file is None:
        return read_cityscapes(found.pictures, options)
    options = replace(options, images=options.images or found.pictures)
    return read_json_dataset(found.json_file, options, found.png_folder)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """A large JSON makes millions of containers and no cycles; collecting doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
