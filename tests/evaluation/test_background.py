"""Scores on labels of things only, against formulas written naively, and their intervals."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from detectron2.structures import Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import sunet
from sunet.data.records import Dataset
from sunet.evaluation.ap import CocoAP
from sunet.evaluation.bootstrap import draw_images
from sunet.evaluation.evaluators import PanopticEvaluator
from sunet.evaluation.panels import ERROR_COLORS, draw_errors
from sunet.evaluation.pq import match_segments
from sunet.structures.box_masks import BoxMasks
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import BACKGROUND, Meaning, Panoptic
from tests.support import save_ids

LABELS = LabelSpace([Category.named(1, "cell", True), Category.named(2, "seed", True)])
SIZE = 120


def random_boxes(random):
    """True boxes x0, y0, x1, y1 with their classes, and guesses: shifted, doubled and invented."""
    corners = random.integers(0, SIZE - 45, (6, 2))
    true = np.hstack(
        [corners, corners + random.integers(12, 45, (6, 2)), random.integers(1, 3, (6, 1))]
    )
    guessed = np.vstack([true[:4], true[:1], np.roll(true[4:], 1, axis=0)[:, [1, 0, 3, 2, 4]]])
    guessed[:, :4] = (guessed[:, :4] + random.integers(-3, 4, (7, 4))).clip(0, SIZE)
    return true.tolist(), guessed.tolist()


def painted(boxes, rest):
    ids = np.full((SIZE, SIZE), rest, np.int32)
    for id, (x0, y0, x1, y1, _) in enumerate(boxes, 1):
        ids[y0:y1, x0:x1] = id
    return ids, {id: boxes[id - 1][4] for id in np.unique(ids).tolist() if id > 0}


def scene(random, crowds=False):
    """A sample, and a model's output for it."""
    true, guessed = random_boxes(random)
    (true_ids, true_classes), (ids, classes) = painted(true, BACKGROUND), painted(guessed, 0)
    meanings = {id: Meaning(LABELS.by_id[c], crowds and id == 2) for id, c in true_classes.items()}
    instances = Instances(
        ids.shape,
        scores=torch.tensor(random.integers(1, 10, len(guessed)) / 10),
        pred_classes=torch.tensor([box[4] - 1 for box in guessed]),
        pred_masks=torch.tensor(np.array([painted([box], 0)[0] > 0 for box in guessed])),
    )
    segments = [{"id": id, "isthing": True, "category_id": c - 1} for id, c in classes.items()]
    channels = torch.tensor([0, *(box[4] for box in guessed)])[torch.tensor(ids)]
    output = {"panoptic_seg": (torch.tensor(ids), segments), "instances": instances}
    return {"truth": Panoptic(true_ids, meanings)}, output | {"sem_seg_labels": channels}


def evaluated(scenes, labels=LABELS):
    evaluator = PanopticEvaluator(Dataset("boxes", "coco_instances", labels, []))
    evaluator.process(*zip(*scenes))
    evaluator.evaluate()
    return evaluator.evaluation


def plain_pq(pairs):
    """Of (true, predicted) lists of (class, mask): no pixel is special."""
    scores = []
    for category in (1, 2):
        ious, count = [], 0
        for sides in pairs:
            true, found = ([mask for c, mask in side if c == category] for side in sides)
            ious += [(t & f).sum() / (t | f).sum() for t in true for f in found]
            count += len(true) + len(found)
        scores.append(100 * sum(iou for iou in ious if iou > 0.5) / (count / 2))
    return np.mean(scores)


def test_pq_of_polygon_labels_equals_a_plain_iou_matching(tmp_path):
    random, pairs = np.random.default_rng(0), []
    categories = LABELS.to_json()
    truth = {"images": [], "annotations": [], "categories": categories}
    prediction = {"annotations": [], "categories": categories}
    for n in range(5):
        sides = [painted(boxes, 0) for boxes in random_boxes(random)]
        pairs.append([[(c, ids == id) for id, c in classes.items()] for ids, classes in sides])
        truth["images"].append({"id": n, "file_name": f"{n}.png", "height": SIZE, "width": SIZE})
        truth["annotations"] += [
            {"image_id": n, "category_id": c, "segmentation": rle.encode(np.asfortranarray(mask))}
            for c, mask in pairs[-1][0]
        ]
        save_ids(tmp_path / "prediction" / f"{n}.png", sides[1][0])
        segments = [{"id": id, "category_id": c} for id, c in sides[1][1].items()]
        prediction["annotations"] += [
            {"image_id": n, "file_name": f"{n}.png", "segments_info": segments}
        ]
    for name, content in {"truth": truth, "prediction": prediction}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content, default=bytes.decode))
    scores = sunet.score(tmp_path / "truth.json", tmp_path / "prediction.json", out=tmp_path)
    assert 10 < scores["PQ"] < 70 and scores["PQ"] == pytest.approx(plain_pq(pairs), abs=1e-9)
    confusions = json.loads((tmp_path / "report.json").read_text())["confusions"]
    assert "(unlabelled)" in {row["truth"] for row in confusions}


def test_miou_counts_what_is_painted_on_the_background():
    sample, output = scene(np.random.default_rng(1))
    true = sample["truth"].paint({s.id: s.category for s in sample["truth"].segments}, 0, int)
    found = output["sem_seg_labels"].numpy()
    ious = [((true == c) & (found == c)).sum() / ((true == c) | (found == c)).sum() for c in (1, 2)]
    assert evaluated([(sample, output)]).scores["mIoU"] == pytest.approx(100 * np.mean(ious))


def test_the_error_panel_shows_spill_and_false_objects_on_the_background():
    cell = Meaning(LABELS.by_id[1])
    truth = Panoptic(painted([[0, 0, 40, 40, 1]], BACKGROUND)[0], {1: cell})
    found = Panoptic(painted([[0, 0, 50, 40, 1], [80, 80, 99, 99, 1]], 0)[0], {1: cell, 2: cell})
    panel = draw_errors(
        np.zeros((SIZE, SIZE, 3), np.uint8), truth, found, match_segments(truth, found)
    )
    for (y, x), name in {(5, 45): "spill of a match", (90, 90): "false positive"}.items():
        assert np.allclose(panel[y, x], np.array(ERROR_COLORS[name]) * 0.75, atol=15)
    assert np.array_equal(panel[5, 5], panel[70, 5])  # a right object, and right background


def test_ap_equals_pycocotools_with_crowds_doubles_and_tied_scores():
    random = np.random.default_rng(2)
    scenes = [scene(random, crowds=n % 2) for n in range(10)]
    true, found = [], []
    for n, (sample, output) in enumerate(scenes):
        true += [(n, s.category, s.mask, {"iscrowd": s.iscrowd}) for s in sample["truth"].segments]
        fields = (value.numpy() for value in output["instances"].get_fields().values())
        found += [(n, k + 1, mask, {"score": score}) for score, k, mask in zip(*fields)]
    indices = COCO(), COCO()
    with contextlib.redirect_stdout(io.StringIO()):
        for index, side in zip(indices, (true, found)):
            annotations = [
                {"id": id, "image_id": n, "category_id": c, "area": mask.sum(), **rest}
                | {"segmentation": rle.encode(np.asfortranarray(mask))}
                for id, (n, c, mask, rest) in enumerate(side, 1)
            ]
            images = [{"id": n, "height": SIZE, "width": SIZE} for n in range(len(scenes))]
            index.dataset = {
                "images": images,
                "annotations": annotations,
                "categories": LABELS.to_json(),
            }
            index.createIndex()
        official = COCOeval(*indices, "segm")
        official.evaluate(), official.accumulate(), official.summarize()
    ours = evaluated(scenes).scores
    names = ("AP", "AP50", "AP75", "APs", "APm")
    assert [ours[name] for name in names] == pytest.approx(100 * official.stats[:5], abs=1e-9)


def test_ap_counts_every_one_of_2000_objects():
    ids = np.arange(1, 2001, dtype=np.int32).reshape(40, 50).repeat(4, 0).repeat(4, 1)
    truth = Panoptic(ids, dict.fromkeys(range(1, 2001), Meaning(LABELS.by_id[1])))
    boxes = torch.tensor([segment.box for segment in truth.segments]).float()
    found = Instances(ids.shape, scores=torch.rand(2000), pred_classes=torch.zeros(2000).long())
    found.pred_masks = BoxMasks(torch.ones(2000, 2, 2), boxes, ids.shape, fade=False)
    metric = CocoAP(LABELS)
    assert metric.summarize([metric.count({"truth": truth}, found)])["AP"] == pytest.approx(100)


def test_each_draw_of_the_bootstrap_is_the_score_of_the_drawn_images():
    random = np.random.default_rng(3)
    scenes = [scene(random) for _ in range(6)]
    for _, output in scenes:  # copies of an image would rank their ties differently
        output["instances"].scores = torch.rand(7)
    whole, draws = evaluated(scenes), draw_images(6)
    assert (draws.sum(axis=1) == 6).all() and draws.std(axis=0) == pytest.approx(0.91, abs=0.1)
    for n in range(3):
        drawn = evaluated([s for s, uses in zip(scenes, draws[n]) for _ in range(uses)]).scores
        resampled = {name: values[n] for name, values in whole._resampled.items()}
        assert resampled == pytest.approx({name: drawn[name] for name in resampled})
    assert list(whole.intervals) == ["PQ", "SQ", "RQ", "PQ_th", "AP", "mIoU"]
    low, high = whole.intervals["PQ"]
    within = (low <= whole._resampled["PQ"]) & (whole._resampled["PQ"] <= high)
    assert low < whole.scores["PQ"] < high and within.mean() == pytest.approx(0.95, abs=0.01)
