"""A class is its name: in fine-tuning, resuming and joining."""

import json

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

import sunet
from sunet.data.fingerprints import unpack
from sunet.data.mapper import PanopticMapper
from sunet.data.splits import open_splits
from sunet.engine.evaluation import evaluate_all
from sunet.engine.initialization import initial_network
from sunet.engine.plan import plan_run
from sunet.engine.starting_config import starting_config
from sunet.inference.trained_model import TrainedModel
from sunet.modeling.losses import pool_background
from sunet.structures.joint_labels import join
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.standard_labels import CITYSCAPES, coco_labels
from tests.data.conversions import to_coco, to_labelme
from tests.data.test_polygon_formats import rectangle, write_labelme
from tests.support import TINY, read_all, write_panoptic


def relabelled(scenes, split, folder, edit):
    path = to_coco(*read_all(scenes, split=split), folder / split, "panoptic")
    content = json.loads(path.read_text())
    edit(content["categories"], [s for a in content["annotations"] for s in a["segments_info"]])
    path.write_text(json.dumps(content))
    return path


def reverse_ids(categories, segments):
    for category in categories:
        category["id"] = 100 - category["id"]
    for segment in segments:
        segment["category_id"] = 100 - segment["category_id"]


def rename_and_add(categories, segments):
    for category in categories:
        category["name"] = {"building": "house", "car": "auto"}.get(
            category["name"], category["name"]
        )
    categories += [
        {"id": 1, "name": "puddle", "isthing": 0},
        {"id": 2, "name": "dog", "isthing": 1},
    ]
    reverse_ids(categories, segments)


@pytest.mark.parametrize("edit", [reverse_ids, rename_and_add])
def test_fine_tuning_starts_where_the_model_was(checkpoint, scenes, tmp_path, caplog, edit):
    train, val = (relabelled(scenes, split, tmp_path, edit) for split in ("train", "val"))
    changes = {"DATASETS.TRAIN": train, "DATASETS.TEST": val, "OUTPUT_DIR": tmp_path}
    with caplog.at_level("INFO"):
        plan = plan_run(starting_config(tmp_path, None, checkpoint, False, changes))
        model = TrainedModel.snapshot(initial_network(plan, plan.cfg), plan.cfg, plan.data.labels)
    before = sunet.evaluate(checkpoint, scenes)
    after = evaluate_all(model, plan.data.validation)
    if edit is rename_and_add:
        after |= {"PQ-building": after["PQ-house"], "PQ-car": after["PQ-auto"]}
        assert "puddle (stuff)" in caplog.text and "house (continues building)" in caplog.text
        assert "Classes dropped: building, car" in caplog.text
    for name in ("road", "sky", "building", "vegetation", "car", "person"):
        assert after[f"PQ-{name}"] == pytest.approx(before[f"PQ-{name}"], abs=1)


def test_known_stuff_stays_stuff_where_the_files_do_not_say(checkpoint, scenes, tmp_path):
    data = to_labelme(*read_all(scenes), tmp_path / "data", as_masks=True)
    run = sunet.train(data, tmp_path / "out", steps=1, start=checkpoint)
    kinds = {c["name"]: c["isthing"] for c in torch.load(run.checkpoint)["labels"]}
    assert (kinds["road"], kinds["sky"], kinds["car"]) == (0, 0, 1) and "train" not in kinds


def test_a_run_resumes_on_other_ids_and_colours_but_not_on_other_names(tmp_path):
    def recolour(content):
        content["categories"][0]["color"] = [1, 2, 3]
        reverse_ids(
            content["categories"], [s for a in content["annotations"] for s in a["segments_info"]]
        )

    out = tmp_path / "out"
    sunet.train(write_panoptic(tmp_path), out, steps=1, overrides=TINY)
    run = sunet.train(write_panoptic(tmp_path, edit=recolour), out, steps=2, resume=True)
    assert [c["id"] for c in torch.load(run.checkpoint)["labels"]] == [3, 7, 9]
    renamed = write_panoptic(tmp_path, edit=lambda c: c["categories"][0].update(name="bus"))
    with pytest.raises(sunet.InputError, match="--from"):
        sunet.train(renamed, out, steps=3, resume=True)


def test_sets_that_differ_in_a_colour_join_with_their_ids():
    spaces = [
        LabelSpace([Category.named(7, "road", False, color), Category.named(26, "car", True)])
        for color in ((1, 2, 3), (9, 9, 9))
    ]
    assert [category.id for category in join(spaces).categories] == [7, 26]


@pytest.mark.parametrize("merged", [False, True])
def test_one_sets_background_may_be_the_stuff_of_another(tmp_path, merged):
    cars = write_labelme(tmp_path / "cars", [{"label": "car", "points": rectangle(8, 8, 39, 31)}])
    sets = [read_all(cars, stuff=())[0], read_all(write_panoptic(tmp_path / "streets"))[0]]
    labels = join([dataset.labels for dataset in sets])
    assert [c.name for c in labels.categories] == ["(unlabelled)", "road", "sky", "car"]
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 1, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 4}
    settings |= {"SUNET.BACKBONE.NAME": "timm/test_vit", "SUNET.MERGED_THINGS": merged}
    cfg = sunet.get_config("sunet_finetune", TINY | settings | {"SUNET.PRECISION": "fp32"})
    model, logits = build_model(cfg), torch.tensor([0.0, 6, 1, 2])  # It sees road everywhere.
    model.sem_seg_head.direct.bias.data = logits.roll(int(merged))

    unlabelled, road, sky, car = logits.exp()
    background = unlabelled + road + sky
    for dataset, odds in zip(sets, (torch.tensor([background, 0, 0, car]), logits.exp())):
        sample = PanopticMapper(cfg, True, labels=dataset.labels, model_labels=labels)(
            dataset.records[0]
        )
        truth = sample["sem_seg"][sample["sem_seg"] != cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE]
        with EventStorage():
            losses = model([sample])
        expected = -(odds / odds.sum())[truth].log().mean() * cfg.MODEL.SEM_SEG_HEAD.LOSS_WEIGHT
        assert losses["loss_sem_seg"].item() == pytest.approx(expected.item(), rel=1e-4)
        sum(losses.values()).backward()
        assert model.sem_seg_head.direct.bias.grad.isfinite().all()


def test_a_background_that_looks_like_no_stuff_is_learned_as_unlabelled():
    logits = torch.zeros(4, 1, 1, requires_grad=True)
    pool_background(logits, torch.tensor([0, 1, 2])).log_softmax(dim=0)[0].sum().backward()
    unlabelled, road, sky, car = logits.grad.flatten().tolist()
    assert unlabelled > 10 * max(road, sky) > 0 and car == pytest.approx(-1 / 4)


def test_automatic_colours_can_be_told_apart():
    labels = LabelSpace(Category.named(n, f"class {n}", n > 3) for n in range(12))
    colors = torch.tensor([category.color for category in labels.categories]).float()
    assert torch.pdist(colors).min() > 60


def polygons(folder, *names):
    """A labelme folder with a box for each name."""
    shapes = [
        {"label": name, "points": rectangle(20 * n, 5, 20 * n + 15, 40)}
        for n, name in enumerate(names)
    ]
    return str(write_labelme(folder, shapes))


@pytest.mark.parametrize(
    ("start", "stuff", "expected"),
    [
        (CITYSCAPES, None, {"road"}),
        (CITYSCAPES, "fruit", {"road", "fruit"}),
        (CITYSCAPES, "", set()),
        (coco_labels(), "road", {"road"}),
    ],
)
def test_which_stuff_is_inherited_and_that_validation_agrees(tmp_path, start, stuff, expected):
    for split in ("train", "val"):
        polygons(tmp_path / split, "road", "fruit", "car")
    settings = {"DATASETS.TRAIN": tmp_path, "SUNET.DATA.STUFF": stuff, "SUNET.DATA.HOLDOUT": 0.1}
    found = open_splits(sunet.get_config("sunet_finetune", settings), unpack(b""), start)
    for dataset in (*found.train, *found.validation):
        assert {c["name"] for c in dataset.labels.to_json() if not c["isthing"]} == expected


def test_false_objects_of_a_class_that_validation_lacks_count(tmp_path):
    settings = {"DATASETS.TRAIN": polygons(tmp_path / "a", "car", "bus"), "SUNET.DATA.STUFF": ""}
    settings |= {"DATASETS.TEST": polygons(tmp_path / "b", "car")}
    (validation,) = open_splits(
        sunet.get_config("sunet_finetune", settings), unpack(b"")
    ).validation
    assert [category.name for category in validation.labels.things] == ["bus", "car"]


def test_renamed_stuff_in_polygons_is_not_taken_for_a_thing(checkpoint, scenes, tmp_path):
    data = to_labelme(*read_all(scenes), tmp_path / "data", as_masks=True)
    for file in data.glob("*.json"):
        file.write_text(file.read_text().replace('"road"', '"street"'))
    with pytest.raises(sunet.InputError, match="street seems to be its stuff class road"):
        sunet.train(data, tmp_path / "a", steps=1, start=checkpoint)
    run = sunet.train(data, tmp_path / "b", scenes, steps=1, start=checkpoint, stuff="street")
    assert run.scores["PQ-car"] > 60
