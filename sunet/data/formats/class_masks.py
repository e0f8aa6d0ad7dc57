"""Class masks: each value or colour is one class of stuff."""

import re
from collections import Counter
from pathlib import Path

from sunet.data.formats.base import SPLIT_NAMES
from sunet.data.formats.label_maps import Entry, MaskClasses, read_label_map
from sunet.data.formats.masks import (
    Mask,
    MaskFolderFormat,
    mask_records,
    read_mask,
    sample_masks,
    sample_values,
)
from sunet.data.formats.pairing import Pair
from sunet.data.records import Dataset, ReadOptions, Record, panoptic_from_codes
from sunet.structures.colors import Color
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import Meaning, Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.problems import Problem, refusal

LABEL_MAPS = ("labelmap.txt", "label_map.txt", "class_names.txt", "classes.txt", "labels.txt")
VOID_VALUE = 255
MOST_UNNAMED_COLORS = 64  # more than these come from smoothed edges, not from classes
BLACK = (0, 0, 0)


def _voc_color(value: int) -> Color:
    """The value's bits are dealt out to red, green and blue in turn, from their highest bit on."""
    red, green, blue = (
        sum((value >> (3 * place + band) & 1) << (7 - place) for place in range(3))
        for band in range(3)
    )
    return red, green, blue


VOC_COLORS = {_voc_color(value): value for value in range(256)}


class ClassMasks(MaskFolderFormat):
    name = "class_masks"
    expects = "images/ and masks/, in which each value or colour is one class, and labelmap.txt"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return self.has_masks(path, options)

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        pairs, label_map = self.pairs(path, options), find_label_map(path)
        if not (label_map or options.format or _unnamed(options.known)):
            cause = "its masks could number objects or classes, and no labelmap.txt names any"
            problem = Problem(path, cause, "Give --format instance_masks or --format class_masks")
            records = mask_records([p._replace(label_file=None) for p in pairs], decode_classes)
            return Dataset(str(path), self.name, LabelSpace([]), records, (problem,))
        entries = read_label_map(label_map) if label_map else unnamed_classes(path, pairs, options)
        if len(entries) == 2 and set().union(*sample_values(pairs, 20)) == {0, VOID_VALUE}:
            entries[1] = entries[1]._replace(value=VOID_VALUE)  # black and white
        classes = MaskClasses(entries, lambda name: True, options)
        records = mask_records(pairs, decode_classes)
        for record in records:
            record["segments_info"] = classes
        return Dataset(str(path), self.name, classes.labels, records, lists_classes=bool(label_map))

    def count_oddities(self, record: Record, labels: LabelSpace, truth: Panoptic) -> Counter[str]:
        return count_strays(record)


def find_label_map(folder: Path) -> Path | None:
    """In the folder, or above it if it is one split."""
    is_split = folder.absolute().name.lower() in (*SPLIT_NAMES, "test")
    places = [folder, folder.absolute().parent] if is_split else [folder]
    return next((p / name for p in places for name in LABEL_MAPS if (p / name).is_file()), None)


def unnamed_classes(path: Path, pairs: list[Pair], options: ReadOptions) -> list[Entry]:
    """One for each colour in the masks or, if all are grey, for each number. All are read.

    Of only two, black is the background and 255 is a class. A split may have only two by chance,
    so the classes that were trained on settle that where they are known.
    """
    known = _unnamed(options.known)
    numbers, colors = set(), set()
    for mask in sample_masks(pairs, len(pairs) + 1):
        for value in Runs(mask.values).ids.tolist():
            numbers.add(mask.number(value))
            if not (mask.palette and value == VOID_VALUE):
                colors.add(mask.color(value))
        if None in numbers and len(colors) > MOST_UNNAMED_COLORS:
            cause = f"its masks have over {MOST_UNNAMED_COLORS} colours, as smoothed edges give"
            raise refusal(path, cause, "List the classes in labelmap.txt, as name:R,G,B::")
    if any(color and len(set(color)) > 1 for color in colors):
        listed = sorted(bytes(color) for color in colors if color)
        entries = [Entry(int(c.hex(), 16), f"class {c.hex()}", (c[0], c[1], c[2])) for c in listed]
    else:
        found = sorted(n for n in numbers if n is not None and n >= 0)
        is_binary = f"class {VOID_VALUE}" in known if known else found == [0, VOID_VALUE]
        entries = [Entry(n, f"class {n}") for n in found if n != VOID_VALUE or is_binary]
    has_background = options.known.background if options.known and known else len(entries) == 2
    if has_background and entries and entries[0].value == 0:
        entries[0] = entries[0]._replace(name="background")
    return entries


def classify(mask: Mask, classes: MaskClasses) -> tuple[dict[int, int | None], int]:
    """The label map's value for each of a mask's own, and how many pixels it has none for.

    A mask is read by its colours if the label map knows most of those that are not black, and
    else by its numbers.
    """
    runs = Runs(mask.values)
    areas = dict(zip(runs.ids.tolist(), runs.areas.tolist()))
    void = {
        v for v in areas if VOID_VALUE in (mask.number(v), VOC_COLORS.get(mask.color(v) or BLACK))
    }
    shown = {v: area for v, area in areas.items() if mask.color(v) != BLACK}
    # Where the label map gives no colours, tools paint with those of Pascal VOC.
    colors = classes.by_color or (VOC_COLORS if mask.is_rgb else {})
    known = sum(area for v, area in shown.items() if mask.color(v) in colors)
    by_color = 2 * known > sum(shown.values()) if shown else BLACK in colors
    found = {v: colors.get(mask.color(v) or BLACK) if by_color else mask.number(v) for v in areas}
    strays = [v for v, value in found.items() if value not in classes.values and v not in void]
    unknown = sorted(shown.keys() & strays, key=areas.__getitem__, reverse=True)
    if sum(areas[v] for v in unknown) > max(sum(shown.values()) / 2, mask.values.size / 20):
        values = name_some(mask.color(v) if mask.is_rgb or by_color else v for v in unknown)
        raise InputError(f"most of its labels are not in the label map: {values}. List them")
    return found, sum(areas[v] for v in strays)


def decode_classes(record: Record, labels: LabelSpace) -> Panoptic:
    mask, classes = read_mask(str(record["pan_seg_file_name"])), record["segments_info"]
    found, _ = classify(mask, classes)

    def segment(value: int) -> tuple[int, Meaning] | int:
        return classes.segment(record, labels, found[value], None)

    return panoptic_from_codes(mask.values, segment)


def count_strays(record: Record) -> Counter[str]:
    _, lost = classify(read_mask(str(record["pan_seg_file_name"])), record["segments_info"])
    return Counter(
        {"Pixels of stray colours or values, which the label map lacks, and are void": lost}
    )


def _unnamed(model: LabelSpace | None) -> list[str]:
    """The names of the model's classes, if it was trained on masks that had none for them."""
    names = [c.name for c in model.categories if c != UNLABELLED] if model else []
    return names if all(re.fullmatch("class [0-9a-f]+", name) for name in names) else []
