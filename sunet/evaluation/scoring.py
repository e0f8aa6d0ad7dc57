"""Scoring any model's COCO panoptic output against a data set."""

from collections import Counter
from pathlib import Path

from tqdm import tqdm

from sunet.data.catalog import read_json_dataset
from sunet.data.records import Dataset, ReadOptions, Record, read_truth
from sunet.errors import InputError, name_some
from sunet.evaluation.pq import Outcome, match_segments
from sunet.runtime import map_in_threads
from sunet.segments import Panoptic


class Comparison:
    """A data set and a prediction file, paired image by image: by id, or else by name."""

    def __init__(self, truth: Dataset, prediction_file: Path) -> None:
        if prediction_file.is_dir():
            prediction_file /= "panoptic.json"
        self.truth = truth
        predictions = read_json_dataset(prediction_file, ReadOptions(), truth.labels)
        if predictions.problems:
            raise InputError(predictions.problems[0])
        labelled = [record for record in predictions.records if record["pan_seg_file_name"]]
        self.predictions = _pair(truth.records, labelled, prediction_file)

    def read(self, index: int) -> tuple[Panoptic, Panoptic]:
        """One image's truth and prediction."""
        records = self.truth.records[index], self.predictions[index]
        truth, prediction = (read_truth(record, self.truth.labels) for record in records)
        if truth.ids.shape != prediction.ids.shape:
            (height, width), (true_height, true_width) = prediction.ids.shape, truth.ids.shape
            raise InputError(
                f"{records[1]['pan_seg_file_name']}: is {width}×{height}, but the truth is "
                f"{true_width}×{true_height}. Predict at the picture's full size"
            )
        return truth, prediction

    def outcomes(self) -> list[list[Outcome]]:
        """What became of each image's segments."""
        count = len(self.predictions)
        scored = map_in_threads(lambda index: match_segments(*self.read(index)), range(count))
        return list(tqdm(scored, "Scoring", count, leave=False, disable=None))


def _pair(truth: list[Record], predictions: list[Record], source: Path) -> list[Record]:
    """Each true image's prediction, by the first key that pairs them all."""
    fewest_missing = [record["name"] for record in truth]
    for key in (
        lambda record: str(record["image_id"]),
        lambda record: record["name"],
        lambda record: record["name"].rpartition("/")[2],
    ):
        found = {key(record): record for record in predictions}
        uses = Counter(map(key, predictions)) + Counter(map(key, truth))
        missing = [r["name"] for r in truth if key(r) not in found or uses[key(r)] != 2]
        if not missing:
            return [found[key(record)] for record in truth]
        fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(f"{source}: has no prediction for {name_some(fewest_missing)}")
