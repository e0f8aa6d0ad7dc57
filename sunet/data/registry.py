"""Detectron2's catalogs: looking a name up, and entering one of our data sets."""

from pathlib import Path
from typing import NamedTuple

from detectron2.data import DatasetCatalog, MetadataCatalog

from sunet.data.records import Dataset
from sunet.utils.errors import InputError


class RegisteredFiles(NamedTuple):
    pictures: Path
    json_file: Path | None = None  # None for Cityscapes, which is read as downloaded
    png_folder: Path | None = None  # None where the PNGs lie beside the JSON


def register_dataset(dataset: Dataset) -> str:
    """Enter a data set in Detectron2's catalogs, with the metadata that its evaluators and its
    Visualizer need for our models' outputs. Returns the name there."""
    name = f"sunet/{dataset.name}"
    for catalog in (DatasetCatalog, MetadataCatalog):
        if name in catalog:
            catalog.remove(name)
    DatasetCatalog.register(name, lambda: dataset.records)
    MetadataCatalog.get(name).set(sunet_dataset=dataset, **dataset.labels.metadata())
    return name


def find_registered(name: str) -> Dataset | RegisteredFiles | None:
    if name not in DatasetCatalog:
        return None
    metadata = MetadataCatalog.get(name)
    if dataset := metadata.get("sunet_dataset"):
        return dataset
    pictures, json_file = metadata.get("image_root"), metadata.get("panoptic_json")
    if pictures is None or json_file is None:
        raise InputError(
            f"{name}: is registered without `panoptic_json` and `image_root`, so it is not a "
            "panoptic data set. Give the path of its labels instead"
        )
    is_cityscapes = Path(pictures).parent.name == "leftImg8bit"
    if not (needed := Path(pictures if is_cityscapes else json_file)).exists():
        raise InputError(
            f"{name}: {needed} does not exist. Set DETECTRON2_DATASETS to the folder that holds "
            "cityscapes/ and coco/, or give the data set's path"
        )
    if is_cityscapes:
        return RegisteredFiles(Path(pictures))
    # Detectron2 expects COCO's PNGs to have been moved out of annotations/.
    pngs = Path(metadata.get("panoptic_root") or needed.with_suffix(""))
    return RegisteredFiles(Path(pictures), needed, pngs if pngs.is_dir() else None)
