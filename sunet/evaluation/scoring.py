"""Scoring any model's COCO panoptic output against a data set."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from sunet.data.catalog import parsed_coco
from sunet.data.checks import open_labelled, refuse, without_things
from sunet.data.formats.coco import marks_things
from sunet.data.formats.coco_panoptic import read_coco_panoptic
from sunet.data.records import ReadOptions, Record, read_truth
from sunet.evaluation.pq import Outcome, match_segments
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.system import map_in_processes

logger = logging.getLogger(__name__)


class Comparison:
    """A data set and a prediction file, paired image by image: by id, or else by name."""

    def __init__(self, truth: str, prediction_file: Path, options: ReadOptions) -> None:
        if prediction_file.is_dir():
            prediction_file /= "panoptic.json"
        with parsed_coco(prediction_file) as (content, is_panoptic):
            if not is_panoptic:
                raise InputError(f"{prediction_file}: an instances JSON, not a panoptic one")
            categories = content.get("categories") or []
            known = LabelSpace.from_json(categories) if marks_things(categories) else None
            self.truth = open_labelled(truth, replace(options, known=known), needs_pictures=False)
            predictions = read_coco_panoptic(
                prediction_file, content, ReadOptions(), self.truth.labels
            )
        refuse(predictions, predictions.problems)
        for doubt in without_things(self.truth):
            logger.warning(doubt)
        _warn_of_other_ids(self.truth.labels, known, prediction_file)
        labelled = [record for record in predictions.records if record["pan_seg_file_name"]]
        self.predictions = _pair(self.truth.records, labelled, prediction_file)

    def prediction(self, index: int) -> Panoptic:
        return read_truth(self.predictions[index], self.truth.labels)

    def outcomes(self) -> list[list[Outcome]]:
        """What became of each image's segments."""
        pairs = list(zip(self.truth.records, self.predictions))
        scored = map_in_processes(partial(_score_image, self.truth.labels), pairs)
        return list(tqdm(scored, "Scoring", len(pairs), leave=False, disable=None))


def _score_image(labels: LabelSpace, records: tuple[Record, Record]) -> list[Outcome]:
    truth, prediction = (read_truth(record, labels) for record in records)
    if truth.ids.shape != prediction.ids.shape:
        (height, width), (true_height, true_width) = prediction.ids.shape, truth.ids.shape
        raise InputError(
            f"{records[1]['pan_seg_file_name']}: is {width}×{height}, but the truth is "
            f"{true_width}×{true_height}. Predict at the picture's full size"
        )
    return match_segments(truth, prediction)


def _warn_of_other_ids(truth: LabelSpace, predicted: LabelSpace | None, source: Path) -> None:
    true_ids = {(c.name, c.isthing): c.id for c in truth.categories}
    categories = predicted.categories if predicted else ()
    if moved := [c.name for c in categories if true_ids.get((c.name, c.isthing), c.id) != c.id]:
        logger.warning(
            f"{source}: numbers {name_some(moved)} differently from the truth, whose ids are used. "
            "`sunet predict` writes a data set's own ids when that set is its INPUT"
        )


def _pair(truth: list[Record], predictions: list[Record], source: Path) -> list[Record]:
    """Each true image's prediction, by the first key that pairs them all."""
    fewest_missing = [record["name"] for record in truth]
    pairings = []
    for key in (
        lambda record: str(record["image_id"]),
        lambda record: record["name"],
        lambda record: record["name"].rpartition("/")[2],
    ):
        found = {key(record): record for record in predictions}
        uses = Counter(map(key, predictions)) + Counter(map(key, truth))
        missing = [r["name"] for r in truth if key(r) not in found or uses[key(r)] != 2]
        if not missing:
            pairings.append([found[key(record)] for record in truth])
        fewest_missing = min(fewest_missing, missing, key=len)
    if not pairings:
        raise InputError(f"{source}: has no prediction for {name_some(fewest_missing)}")
    if any(a is not b for a, b in zip(pairings[0], pairings[-1])):
        raise InputError(
            f"{source}: its image ids and its file names pair it with the truth in different ways. "
            "Use the truth's image ids, as `sunet predict` does when the data set is its INPUT"
        )
    return pairings[0]
