"""Our metrics against the official evaluators."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as official_ap
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, COCOPanopticEvaluator
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools import mask as rle

import sunet
from sunet.checkpoint.weights import read_weights
from sunet.data.loaders import EvaluationBatches
from sunet.data.records import ReadOptions
from sunet.data.registry import register_dataset
from sunet.evaluation.ap import CityscapesAP, CocoAP
from sunet.evaluation.evaluators import PanopticEvaluator
from sunet.evaluation.iou import SemanticIoU
from sunet.evaluation.scoring import score_files
from sunet.evaluation.tables import format_evaluation
from sunet.structures.labels import LabelSpace
from tests.support import load_ids, official_pq, read_all, save_ids, write_panoptic


def perturbed(annotation, ids, categories, random, last_class=1):
    """Shift the map; drop, merge and relabel segments; add false ones, also on crowds and void."""
    segments = {s["id"]: s["category_id"] for s in annotation["segments_info"]}
    ids = np.roll(ids, random.integers(-9, 10, 2), axis=(0, 1))
    for id in list(segments):
        fate = random.random()
        if fate < 0.2:
            ids[ids == id] = 0 if fate < 0.1 else random.choice(list(segments))
        elif fate < 0.3:
            segments[id] = int(random.choice(categories))
    ids[(ids == 0) & (np.arange(ids.shape[1]) % 200 < 100)] = 1
    top, left = random.integers(0, 200, 2)
    ids[top : top + 60, left : left + 80] = 2
    segments |= {1: int(random.choice(categories)), 2: last_class}
    return ids, [{"id": int(id), "category_id": segments[id]} for id in np.unique(ids) if id]


@pytest.mark.parametrize("split", ["val", "train"])
def test_pq_equals_the_official_evaluators(real, tmp_path, run, split):
    truth = real / "coco" / "annotations" / f"panoptic_{split}2017.json"
    content, random = json.loads(truth.read_text()), np.random.default_rng(0)
    assert any(s["iscrowd"] for a in content["annotations"] for s in a["segments_info"])
    categories = [category["id"] for category in content["categories"]]
    for annotation in content["annotations"]:
        ids = load_ids(truth.with_suffix("") / annotation["file_name"])
        ids, annotation["segments_info"] = perturbed(annotation, ids, categories, random)
        save_ids(tmp_path / "prediction" / annotation["file_name"], ids)
    prediction = tmp_path / "prediction.json"
    prediction.write_text(json.dumps({"annotations": content["annotations"]}))

    ours = json.loads(run("score", truth, prediction, "--json").out)
    official = official_pq(truth, prediction, tmp_path)
    assert 20 < ours["PQ"] < 80
    for metric in ("PQ", "SQ", "RQ"):
        for suffix, group in (("", "All"), ("_th", "Things"), ("_st", "Stuff")):
            assert ours[metric + suffix] == pytest.approx(
                100 * official[group][metric.lower()], abs=1e-9
            )
        for category in content["categories"]:
            expected = 100 * official["per_class"][category["id"]][metric.lower()]
            assert ours.get(f"{metric}-{category['name']}", 0) == pytest.approx(expected, abs=1e-9)


def perfect_output(truth, labels: LabelSpace):
    """What a flawless model would return, in Detectron2's format."""
    things = [s for s in truth.segments if s.isthing and not s.iscrowd]
    ids, first_thing = torch.tensor(truth.ids), len(labels.stuff)
    instances = Instances(
        ids.shape,
        pred_boxes=Boxes(torch.tensor([s.box for s in things]).view(-1, 4)),
        scores=torch.linspace(1, 0.5, len(things)),
        pred_classes=torch.tensor([labels.channel[s.category] - first_thing for s in things]),
        pred_masks=ids == torch.tensor([s.id for s in things]).view(-1, 1, 1),
    )
    logits, segments = torch.zeros(len(labels), *ids.shape, dtype=torch.uint8), []
    for s in truth.segments:
        logits[labels.channel[s.category]][ids == s.id] = 1
        category = labels.channel[s.category] - first_thing * s.isthing
        segments.append({"id": s.id, "isthing": s.isthing, "category_id": category})
    return {"panoptic_seg": (ids, segments), "instances": instances, "sem_seg": logits}


@pytest.mark.parametrize(
    "source", ["cityscapes", "kitti/val", "coco/annotations/panoptic_val2017.json"]
)
def test_perfect_predictions_score_100(source, scenes, request):
    dataset, truths = read_all(
        scenes if source == "cityscapes" else request.getfixturevalue("real") / source
    )
    evaluator = PanopticEvaluator(dataset)
    assert isinstance(evaluator, COCOPanopticEvaluator)
    for record, truth in list(zip(dataset.records, truths))[:12]:
        output = perfect_output(truth, dataset.labels)
        before = copy.deepcopy(output["panoptic_seg"][1])
        evaluator.process([{**record, "truth": truth}], [output])
        assert output["panoptic_seg"][1] == before
    results = evaluator.evaluate()
    scores = results["panoptic_seg"]["PQ"], results["segm"]["AP"], results["sem_seg"]["mIoU"]
    assert scores == pytest.approx((100, 100, 100))


def test_miou_by_hand(tmp_path):
    dataset, (truth,) = read_all(write_panoptic(tmp_path, count=1))
    metric, road_everywhere = SemanticIoU(dataset.labels), np.zeros((48, 64), np.int16)
    road = 100 * (truth.ids == 2).sum() / (truth.ids != 0).sum()
    expected = {"IoU-road": road, "IoU-sky": 0, "IoU-car": 0, "mIoU": road / 3, "pACC": road}
    assert metric.summarize([metric.count(truth, road_everywhere)]) == pytest.approx(expected)
    only_road = metric.summarize([metric.count(truth, np.where(truth.ids == 2, 0, -1))])
    assert only_road == pytest.approx(expected | {"IoU-road": 100, "mIoU": 100 / 3})


@pytest.fixture(scope="module")
def predicted(checkpoint, scenes):
    """A data set, and for each image its sample, the dense output and a compact one."""
    weights, dataset = read_weights(checkpoint), read_all(scenes)[0]
    model = build_model(weights.config).eval()
    model.load_state_dict(weights.tensors)
    trained = sunet.Predictor(checkpoint, ["SUNET.PRECISION", "fp32"]).model
    with torch.no_grad():
        batches = EvaluationBatches(weights.config, dataset)
        return dataset, [(b[0], model(b)[0], trained(b[0], "compact")) for b in batches]


def test_stock_coco_evaluator_takes_our_output_and_agrees_with_ours(predicted, tmp_path):
    dataset, results = predicted
    annotations = [
        {
            "image_id": sample["image_id"],
            "category_id": s.category,
            "iscrowd": 0,
            "area": s.area,
            "bbox": [0, 0, 1, 1],
        }
        | {"segmentation": rle.encode(np.asfortranarray(sample["truth"].ids == s.id))}
        for sample, _, _ in results
        for s in sample["truth"].segments
        if s.isthing
    ]
    content = {
        "info": {},
        "images": [{"id": r["image_id"], "height": 128, "width": 256} for r in dataset.records],
        "categories": [{"id": c.id, "name": c.name} for c in dataset.labels.things],
        "annotations": [{**a, "id": id} for id, a in enumerate(annotations, 1)],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content, default=bytes.decode))
    ours = CocoAP(dataset.labels)
    name = register_dataset(dataset)
    MetadataCatalog.get(name).json_file = str(tmp_path / "instances.json")
    stock = COCOEvaluator(name, tasks=("segm",), use_fast_impl=False)
    stock.reset()
    for sample, dense, _ in results:
        stock.process([sample], [dense])
    expected = {k: v for k, v in stock.evaluate()["segm"].items() if not math.isnan(v)}
    assert 10 < expected["AP"] < 100
    scores = ours.summarize([ours.count(s, dense["instances"]) for s, dense, _ in results])
    assert {k: v for k, v in scores.items() if k in expected} == pytest.approx(expected)


def test_masks_in_their_boxes_are_scored_like_dense_ones(predicted):
    dataset, ((sample, _, compact), *_) = predicted
    metric, found = CocoAP(dataset.labels), compact["instances"]
    dense = Instances(found.image_size, **found.get_fields())
    dense.pred_masks = found.pred_masks.to_bitmasks()
    boxed, whole = (metric.summarize([metric.count(sample, side)]) for side in (found, dense))
    assert boxed["AP"] > 10 and boxed == pytest.approx(whole, nan_ok=True)


def test_cityscapes_ap_equals_the_official_pipelines(predicted, tmp_path, monkeypatch):
    dataset, results = predicted
    monkeypatch.chdir(tmp_path)
    ours, judged, listings, label_files = CityscapesAP(dataset.labels), [], [], []
    for number, (sample, dense, _) in enumerate(results):
        codes = np.array(Image.open(sample["pan_seg_file_name"]))
        crowd, caravan, void = 26, 29000, 1
        codes[codes == 26001], codes[codes == 24001], codes[-12:] = crowd, caravan, void
        label_files.append(str(tmp_path / f"truth{number}.png"))
        Image.fromarray(codes).save(label_files[-1])
        found, lines = dense["instances"].to("cpu"), []
        judged.append(ours.count({**sample, "pan_seg_file_name": label_files[-1]}, found))
        for index, (mask, k, score) in enumerate(
            zip(found.pred_masks, found.pred_classes, found.scores)
        ):
            Image.fromarray(mask.numpy()).save(f"{number}_{index}.png")
            lines.append(f"{number}_{index}.png {dataset.labels.things[k].id} {float(score)}\n")
        listings.append(tmp_path / f"{number}.txt")
        listings[-1].write_text("".join(lines))
    settings = copy.copy(official_ap.args)
    settings.predictionPath, settings.gtInstancesFile = str(tmp_path), "instances.json"
    settings.JSONOutput, settings.quiet = False, True
    # The official code predates numpy 2.4, which lacks `in1d`, and cannot dump numpy's integers.
    monkeypatch.setattr(np, "in1d", lambda a, b: np.isin(a, b).ravel(), raising=False)
    monkeypatch.setattr(official_ap, "writeDict2JSON", lambda *_: None)
    official = official_ap.evaluateImgLists(listings, label_files, settings)["averages"]
    scores = ours.summarize(judged)
    assert 10 < scores["AP"] < 100
    expected = 100 * official["allAp"], 100 * official["allAp50%"]
    assert (scores["AP"], scores["AP50"]) == pytest.approx(expected, abs=1e-9)


def test_score_pairs_by_name_when_ids_differ_and_says_what_is_missing(tmp_path, run, attempt):
    def rename(content):
        for image, annotation in zip(content["images"], content["annotations"]):
            image["id"] = annotation["image_id"] = f"other {image['id']}"

    truth = write_panoptic(tmp_path / "truth")
    scores = json.loads(
        run("score", truth, write_panoptic(tmp_path / "a", edit=rename), "--json").out
    )
    assert scores["PQ"] == 100
    assert (
        "no prediction for 2"
        in attempt("score", truth, write_panoptic(tmp_path / "b", count=2)).error
    )


def test_score_takes_segments_as_given(tmp_path, run):
    """Two predicted halves of the sky are not merged, and with no things PQ_th is null."""

    def only_stuff(content):
        content["categories"][0]["isthing"] = 0

    def split_sky(content):
        content["annotations"][0]["segments_info"].append({"id": 5, "category_id": 9, "area": 1})

    truth, prediction = (
        write_panoptic(tmp_path / "t", 1, only_stuff),
        write_panoptic(tmp_path / "p", 1, split_sky),
    )
    png = prediction.with_suffix("") / "0.png"
    ids = load_ids(png)
    ids[:5] = 5
    save_ids(png, ids)
    assert json.loads(run("score", truth, prediction, "--json").out)["RQ-sky"] == pytest.approx(
        100 / 1.5
    )
    all_stuff = run("score", truth, truth, "--json", "--stuff", "car,road,sky")
    assert json.loads(all_stuff.out)["PQ_th"] is None


def test_importing_registers_the_documented_names():
    from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

    assert all(name in META_ARCH_REGISTRY for name in ("SUNet", "EfficientPS"))
    kinds = ("pb_resnet", "pb_resnet_fpn", "resnet_cn", "pb_resnet_cn")
    assert all(f"build_{kind}_backbone" in BACKBONE_REGISTRY for kind in kinds)
    assert sunet.get_config("sunet_R50_cityscapes").MODEL.META_ARCHITECTURE == "SUNet"


def test_score_refuses_ids_that_contradict_the_names(tmp_path, attempt):
    def renumber(content):
        for image, annotation in zip(content["images"], content["annotations"]):
            image["id"] = annotation["image_id"] = 2 - image["id"]

    files = write_panoptic(tmp_path / "t"), write_panoptic(tmp_path / "p", edit=renumber)
    assert "different ways" in attempt("score", *files).error


def test_score_pairs_classes_by_name(tmp_path):
    def swap_ids_and_respell(content):
        swap = {3: 9, 9: 7, 7: 3}
        for category in content["categories"]:
            category["id"], category["name"] = swap[category["id"]], category["name"].title()
        for segment in (s for a in content["annotations"] for s in a["segments_info"]):
            segment["category_id"] = swap[segment["category_id"]]

    truth = write_panoptic(tmp_path / "truth")
    assert (
        sunet.score(truth, write_panoptic(tmp_path / "p", edit=swap_ids_and_respell))["PQ"] == 100
    )


def test_predicted_classes_that_the_truth_lacks_are_void_and_named(tmp_path):
    def renamed(*names):
        def edit(content):
            for category, name in zip(content["categories"], names):
                category["name"] = name

        return write_panoptic(tmp_path / names[-1], edit=edit)

    truth = str(write_panoptic(tmp_path / "truth"))
    scored = score_files(truth, renamed("cow"), ReadOptions())
    assert (scored.scores["PQ-car"], scored.scores["PQ_st"]) == (0, 100)
    assert "PQ-cow" not in scored.scores and "no class cow" in format_evaluation(scored)
    with pytest.raises(sunet.InputError, match="none of its classes"):
        score_files(truth, renamed("cow", "grass", "barn"), ReadOptions())


@pytest.mark.parametrize("source", ["cityscapes", "kitti/val"])
def test_pq_equals_the_official_evaluators_on_street_labels(source, scenes, tmp_path, request):
    source = scenes if source == "cityscapes" else request.getfixturevalue("real") / source
    (dataset, _), random = read_all(source), np.random.default_rng(1)
    records, classes = dataset.records[:6], dataset.labels.to_json()
    sides = {"truth": [], "prediction": []}
    for record in records:
        codes = np.asarray(Image.open(record["pan_seg_file_name"])).astype(np.int64)
        label, number = np.divmod(codes, 256) if dataset.kind == "kitti" else (codes, 0)
        codes = np.where((number > 0) & (label >= 24), 1000 * label + number, label)
        ids = np.where(
            np.isin(np.where(codes < 1000, codes, codes // 1000), [c["id"] for c in classes]),
            codes,
            0,
        )
        true = [
            {"id": id, "category_id": id // 1000 or id, "iscrowd": int(24 <= id < 1000), "area": n}
            for id, n in zip(*(side.tolist() for side in np.unique(ids, return_counts=True)))
            if id
        ]
        guess = perturbed({"segments_info": true}, ids, [7, 23, 26], random, last_class=26)
        for side, (id_map, segments) in zip(sides, ((ids, true), guess)):
            name = f"{record['image_id']}.png"
            save_ids(tmp_path / side / name, id_map)
            sides[side] += [{"image_id": name[:-4], "file_name": name, "segments_info": segments}]
    files = [tmp_path / f"{side}.json" for side in sides]
    for file, annotations in zip(files, sides.values()):
        file.write_text(json.dumps({"annotations": annotations, "categories": classes}))
    dataset.records[:] = records
    ours = score_files(register_dataset(dataset), files[1], ReadOptions()).scores["PQ"]
    assert 10 < ours < 90
    assert ours == pytest.approx(100 * official_pq(*files, tmp_path)["All"]["pq"], abs=1e-9)
