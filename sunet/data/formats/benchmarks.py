"""Benchmarks that come as COCO panoptic: Mapillary Vistas, WildDash 2, and VIPER once converted."""

from dataclasses import replace

from sunet.data.records import Dataset, ReadOptions, split_records
from sunet.structures.joint_labels import concept
from sunet.structures.labels import LabelSpace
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


def recognise_benchmark(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Know a benchmark by its classes, and keep those that its organisers evaluate."""
    names = {category.id: concept(category)[0] for category in dataset.labels.categories}

    def has(expected: dict[int, str]) -> bool:
        return expected.items() <= names.items()

    if has({1: "bird", 2: "groundanimal"}):
        return replace(dataset, kind="vistas")
    if has({1: "person", 90: "toothbrush", 92: "banner", 200: "rugmerged"}):
        return replace(dataset, kind="coco")
    if has({10: "infrastructure", 15: "mobilebarrier", 19: "trashcan"}):
        return replace(dataset, kind="viper", labels=VIPER)
    if has({34: "pickup", 35: "van", 36: "billboard", 38: "roadmarking"}):
        labels = LabelSpace(c for c in dataset.labels.categories if c.id in WILDDASH_EVALUATED)
        dataset = replace(dataset, kind="wilddash", labels=labels)
        if options.whole:
            return dataset
        count = max(round(WILDDASH_VALIDATION_SHARE * len(dataset.records)), 1)
        train, validation = split_records(dataset.records, count)
        records = train if options.split == "train" else validation
        return replace(dataset, records=records, has_validation=True)
    return dataset
