"""Detectron2's catalogs: reading a registered name, and entering one of our data sets."""

from dataclasses import replace
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog

from sunet.data.formats.cityscapes import Cityscapes
from sunet.data.formats.coco_panoptic import CocoPanoptic
from sunet.data.formats.detectron2_dicts import read_dicts
from sunet.data.records import Dataset, ReadOptions
from sunet.utils.errors import InputError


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


def entered_dataset(name: str) -> Dataset | None:
    """The data set that `register_dataset` entered under this name, if any."""
    return MetadataCatalog.get(name).get("sunet_dataset") if name in DatasetCatalog else None


def read_registered(name: str, options: ReadOptions) -> Dataset | None:
    """Panoptic sets are read from their original files, so need no preparing for Detectron2."""
    if name not in DatasetCatalog:
        return None
    metadata = MetadataCatalog.get(name)
    pictures = metadata.get("image_root") or metadata.get("image_dir")
    panoptic = metadata.get("panoptic_json")
    is_cityscapes = pictures and Path(pictures).parent.name == "leftImg8bit"
    needed = pictures if is_cityscapes else panoptic or metadata.get("json_file")
    if needed and not Path(needed).exists():
        raise InputError(
            f"{name}: {needed} does not exist. For Detectron2's own names, set "
            "DETECTRON2_DATASETS to the folder that holds cityscapes/ and coco/"
        )
    if is_cityscapes:
        return Cityscapes().read(Path(pictures), options)
    if not (panoptic and pictures):
        return read_dicts(name, DatasetCatalog.get(name), metadata, options)
    # Detectron2 expects COCO's PNGs to have been moved out of annotations/.
    pngs = Path(metadata.get("panoptic_root") or Path(panoptic).with_suffix(""))
    options = replace(options, images=options.images or Path(pictures))
    return CocoPanoptic().read(Path(panoptic), options, pngs if pngs.is_dir() else None)
