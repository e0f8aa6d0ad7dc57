"""Benchmarks that come as COCO panoptic: Mapillary Vistas, WildDash 2, and VIPER once converted."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from sunet.data.formats.coco_panoptic import decode_panoptic, fold_segments
from sunet.data.records import Dataset, ReadOptions, Record, split_records
from sunet.structures.joint_labels import concept
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import VOID, Panoptic
from sunet.structures.standard_labels import VIPER

# WildDash 2 labels 81 classes and evaluates 26. These others fold into one; the rest are void.
WILDDASH_EVALUATED = frozenset({1, 7, 8, 11, 12, 13, 14, 17, *range(19, 29), *range(31, 39)})
WILDDASH_FOLDS = {
    source: target
    for target, sources in {
        1: [67],
        7: [41, 43, 61, 64, 70, 74, 75, 76, 79],
        8: [52, 65, 77, 80],
        12: [56],
        17: [18, 45, 46],
        22: [78],
        25: [47, 48, 49],
        32: [58],
    }.items()
    for source in sources
}
WILDDASH_VALIDATION_SHARE = 0.2

# The source data sets' ids, whatever they mean: decoding needs only to accept them.
ANY_ID = LabelSpace(Category.named(id, str(id), isthing=True) for id in range(256))


def find_vistas_json(folder: Path, options: ReadOptions) -> Path | None:
    """Version 1.2's labels, in its own download or in that of 2.0, under a split or the root."""
    for split in (folder, folder / ("training" if options.split == "train" else "validation")):
        for labels in (split / "panoptic", split / "v1.2" / "panoptic"):
            if found := sorted(labels.glob("panoptic_20*.json")):
                return found[0]
    return None


def apply_benchmark_rules(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Know a benchmark by its classes, and read it as its organisers evaluate it."""
    names = {category.id: concept(category)[0] for category in dataset.labels.categories}

    def has(expected: dict[int, str]) -> bool:
        return expected.items() <= names.items()

    if has({1: "bird", 2: "groundanimal", 3: "curb"}):
        return replace(dataset, kind="vistas")
    if has({1: "person", 90: "toothbrush", 92: "banner", 200: "rugmerged"}):
        return replace(dataset, kind="coco")
    if has({10: "infrastructure", 15: "mobilebarrier", 19: "trashcan"}):
        return _folded(dataset, "viper", VIPER, {})
    if has({34: "pickup", 35: "van", 36: "billboard", 38: "roadmarking"}):
        labels = LabelSpace(c for c in dataset.labels.categories if c.id in WILDDASH_EVALUATED)
        dataset = _folded(dataset, "wilddash", labels, WILDDASH_FOLDS)
        if options.whole:
            return dataset
        count = max(round(WILDDASH_VALIDATION_SHARE * len(dataset.records)), 1)
        train, validation = split_records(dataset.records, count)
        return replace(dataset, records=train if options.split == "train" else validation)
    return dataset


def _folded(dataset: Dataset, kind: str, labels: LabelSpace, folds: dict[int, int]) -> Dataset:
    decode = partial(_decode_folded, folds)
    records: list[Record] = [{**record, "decode": decode} for record in dataset.records]
    return replace(dataset, layout=kind, kind=kind, labels=labels, records=records)


def _decode_folded(folds: dict[int, int], record: Record, labels: LabelSpace) -> Panoptic:
    listed = [segment for segment in record["segments_info"] if segment.get("id") != VOID]
    return fold_segments(
        decode_panoptic({**record, "segments_info": listed}, ANY_ID), labels, folds
    )
