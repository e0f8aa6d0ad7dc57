"""Scoring any model's COCO panoptic output against a data set."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sunet.data.checks import open_labelled, refuse
from sunet.data.formats.coco import is_predicted, marks_things, parse_coco
from sunet.data.formats.coco_panoptic import read_coco_panoptic
from sunet.data.records import Dataset, ReadOptions, Record, read_truth
from sunet.evaluation.pq import Outcome, match_segments
from sunet.evaluation.summary import Evaluation
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.structures.segments import VOID, Meaning, Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.system import map_in_processes


def score_files(
    truth: str, prediction: Path, options: ReadOptions, against: Path | None = None
) -> Evaluation:
    """Score a prediction, which is a JSON or its folder, and compare it with a second one."""
    files = [
        _PredictionFile(path / "panoptic.json" if path.is_dir() else path)
        for path in (prediction, against)
        if path is not None
    ]
    options = replace(options, known=files[0].labels if files[0].marks_things else None)
    dataset = open_labelled(truth, options, needs_pictures=False)
    first, *second = (file.score(dataset) for file in files)
    return replace(first, against=second[0]) if second else first


class _PredictionFile:
    """Attributes: `labels`, the file's own classes, or None if it does not name them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content, is_panoptic = parse_coco(path)
        if not is_panoptic:
            raise InputError(f"{path}: an instances JSON, not a panoptic one")
        listed = self.content["categories"]
        self.marks_things = marks_things(listed) or is_predicted(self.content)
        named = [{**c, "isthing": c.get("isthing") or 0, "color": None} for c in listed]
        self.labels = LabelSpace.from_json(named) if any(c.get("name") for c in listed) else None

    def score(self, truth: Dataset) -> Evaluation:
        own = self.labels or truth.labels
        predictions = read_coco_panoptic(self.path, self.content, ReadOptions(), own)
        refuse(predictions, predictions.problems)
        records = _pair(truth.records, predictions.labelled_records(), self.path)
        reader = _Reader(own, truth.labels, _pair_classes(own, truth.labels, self.path))

        pairs = list(zip(truth.records, records))
        scored = map_in_processes(partial(_score_image, reader), pairs)
        outcomes = list(tqdm(scored, "Scoring", len(pairs), leave=False, disable=None))
        used = {s.category_id for record in records for s in record["segments_info"]}
        foreign = [own.by_id[id].name for id in sorted(used - reader.classes.keys())]
        return Evaluation(truth, outcomes, lambda n: reader(records[n]), foreign_classes=foreign)


@dataclass(frozen=True)
class _Reader:
    """Reads a prediction in the truth's classes. Those that the truth lacks become void."""

    own_labels: LabelSpace
    true_labels: LabelSpace
    classes: dict[int, Category]  # the true class of each of the prediction's category ids

    def __call__(self, record: Record) -> Panoptic:
        panoptic = read_truth(record, self.own_labels)
        kept = {
            s.id: Meaning(self.classes[s.category], score=s.score)
            for s in panoptic.segments
            if s.category in self.classes
        }
        if len(kept) < len(panoptic.segments):
            return Panoptic(panoptic.paint({id: id for id in kept}, VOID, np.int32), kept)
        return Panoptic(panoptic.ids, kept, panoptic.runs)


def _score_image(reader: _Reader, records: tuple[Record, Record]) -> list[Outcome]:
    truth, prediction = read_truth(records[0], reader.true_labels), reader(records[1])
    if truth.ids.shape != prediction.ids.shape:
        (height, width), (true_height, true_width) = prediction.ids.shape, truth.ids.shape
        raise InputError(
            f"{records[1]['pan_seg_file_name']}: is {width}×{height}, but the truth is "
            f"{true_width}×{true_height}. Predict at the picture's full size"
        )
    return match_segments(truth, prediction)


def _pair_classes(own: LabelSpace, truth: LabelSpace, source: Path) -> dict[int, Category]:
    """The true class of each predicted one, by name. The truth says which are things."""
    classes: dict[int, Category] = {}
    other_kind = LabelSpace(replace(c, isthing=not c.isthing) for c in own.categories if c.id >= 0)
    for predicted in (own, other_kind):
        for id, channel in find_channels(truth, predicted).items():
            if id != UNLABELLED.id and truth.categories[channel] not in classes.values():
                classes.setdefault(id, truth.categories[channel])
    if not classes:
        ours, theirs = (name_some(c["name"] for c in side.to_json()) for side in (own, truth))
        raise InputError(
            f"{source}: none of its classes ({ours}) is among the truth's ({theirs}). "
            "Classes are paired by name, so give them the same names"
        )
    return classes


def _pair(truth: list[Record], predictions: list[Record], source: Path) -> list[Record]:
    """Each true image's prediction, by id or else by name. The two must not contradict."""
    id, name, stem = (
        lambda record: str(record["image_id"]),
        lambda record: record["name"],
        lambda record: record["name"].rpartition("/")[2],
    )
    own_names = set(map(name, predictions))

    def place(record: Record) -> str:
        """The longest end of the picture's path that is predicted, as in valid/images/0."""
        parts = Path(record["file_name"]).absolute().with_suffix("").parts
        ends = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return next((end for end in ends if end in own_names), "")

    pairings = []
    # A video's frames share one file name, so their ids stand for their names.
    for true_key, own_key in ((id, id), (name, name), (name, id), (stem, stem), (place, name)):
        found = {own_key(record): record for record in predictions}
        uses = Counter(map(true_key, truth)) + Counter(map(own_key, predictions))
        pairings.append(
            [found.get(key) if uses[key] == 2 else None for key in map(true_key, truth)]
        )
    best = min(pairings, key=lambda pairing: pairing.count(None))
    if missing := [true["name"] for true, paired in zip(truth, best) if paired is None]:
        raise InputError(f"{source}: has no prediction for {name_some(missing)}")
    by_name = pairings[1] if any(pairings[1]) else pairings[3]
    if best is pairings[0] and any(b and a is not b for a, b in zip(best, by_name)):
        raise InputError(
            f"{source}: its image ids and its file names pair it with the truth in different ways. "
            "Use the truth's image ids, as `sunet predict` does when the data set is its INPUT"
        )
    return [record for record in best if record]
