"""What is validated on was never trained on."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import sunet
from sunet.data.fingerprints import SIMILAR, Gallery, fingerprint, pack, unpack
from sunet.engine.plan import plan_run
from tests.support import TINY, write_panoptic


def names(datasets):
    return {record["name"] for dataset in datasets for record in dataset.records}


def splits(data, **settings):
    settings = TINY | {"DATASETS.TRAIN": data, "SUNET.DATA.HOLDOUT": 0.1} | settings
    cfg = sunet.get_config("sunet_R50_finetune", settings | {"OUTPUT_DIR": data.parent})
    return plan_run(cfg).data


def scored(folder):
    report = json.loads((folder / "report.json").read_text())
    return {image["name"] for image in report["images"]}


def test_real_photos_are_known_after_editing_and_told_apart(real, tmp_path):
    photos = [
        Image.open(f).convert("RGB") for f in sorted((real / "coco" / "val2017").iterdir())[:20]
    ]
    gallery = Gallery(unpack(pack(np.array([fingerprint(np.asarray(p)) for p in photos]))))
    copies = []
    for photo in photos:
        ImageOps.mirror(photo).reduce(2).point(lambda v: v + 5).save(tmp_path / "copy.jpg")
        copies.append(fingerprint(np.asarray(Image.open(tmp_path / "copy.jpg"))))
    assert gallery.copies_of(np.array(copies), SIMILAR).sum(axis=1).tolist() == [1] * 20
    assert gallery.holds(np.array(copies)).sum() >= 18


def test_copies_stay_on_one_side(tmp_path):
    data = write_panoptic(tmp_path, count=30)
    for n in range(10, 30):
        original = Image.open(tmp_path / "set" / f"{n % 10}.jpg")
        original.point(lambda v, n=n: v + n // 2).save(tmp_path / "set" / f"{n}.jpg")
    found = splits(data)
    train, held_out = (
        {int(n) % 10 for n in names(side)} for side in (found.train, found.validation)
    )
    assert len(held_out) == 1 and len(train) == 9 and not train & held_out


def test_the_held_out_share_has_each_class_that_training_can_spare(tmp_path):
    def rare_classes(content):
        content["categories"] += [{"id": id, "name": str(id), "isthing": 1} for id in (20, 21, 22)]
        for image, category in {4: 20, 17: 20, 8: 21, 25: 21, 11: 22}.items():
            content["annotations"][image]["segments_info"][2]["category_id"] = category

    held_out = names(splits(write_panoptic(tmp_path, 30, rare_classes)).validation)
    assert len(held_out) == 3 and "11" not in held_out
    assert len(held_out & {"4", "17"}) == len(held_out & {"8", "25"}) == 1


def test_a_validation_picture_that_is_trained_on_is_named_and_left_out(tmp_path, caplog):
    val = write_panoptic(tmp_path / "val", count=5)
    found = splits(write_panoptic(tmp_path / "train", count=2), **{"DATASETS.TEST": val})
    assert names(found.validation) == {"2", "3", "4"}
    assert "2 of its 5 pictures (0, 1) are also trained on" in caplog.text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    data = write_panoptic(folder / "data", count=20)
    return data, sunet.train(data, folder / "run", steps=2, overrides=TINY)


@pytest.mark.parametrize("suffix", [".pth", ".onnx"])
def test_eval_on_a_moved_training_set_scores_what_was_held_out(trained, tmp_path, run, suffix):
    data, result = trained
    moved = shutil.copytree(data.parent.parent, tmp_path / "moved")
    model = sunet.export(result.folder, tmp_path / f"model{suffix}")
    assert "only the 2 that are held out" in run("eval", model, moved, "--out", tmp_path).err
    assert scored(tmp_path) == scored(result.folder / "inference")
    assert (
        "with training pictures" in run("eval", model, moved, "--all-images", "--out", tmp_path).out
    )
    assert len(scored(tmp_path)) == 20


@pytest.mark.parametrize("way", ["resume", "from"])
def test_a_grown_set_validates_on_no_former_training_picture(trained, tmp_path, run, way):
    _, result = trained
    grown, out = write_panoptic(tmp_path / "grown", count=60), tmp_path / "out"
    if way == "resume":
        shutil.copytree(result.folder, out)
    options = ["--resume"] if way == "resume" else ["--from", result.folder]
    run("train", grown, "--out", out, "--steps", 3, *options)
    former = {str(n) for n in range(20)} - scored(result.folder / "inference")
    assert len(scored(out / "inference")) == 6 and not scored(out / "inference") & former


def test_the_best_weights_are_chosen_anew_on_other_data(checkpoint, scenes, tmp_path, run):
    first = sunet.train(scenes, tmp_path / "out", steps=1, start=checkpoint)
    other = write_panoptic(tmp_path)
    result = run("train", scenes, "--val", other, "--out", first.folder, "--steps", 2, "--resume")
    best = first.folder / "model_best.pth"
    assert "chosen anew" in result.err and first.scores["PQ"] > 50
    assert torch.load(best)["pq"] == pytest.approx(sunet.evaluate(best, other)["PQ"])


def test_nothing_that_is_shared_holds_a_path(trained, tmp_path):
    data, result = trained
    small = sunet.export(result.checkpoint, tmp_path / "small.pth")
    for file in (small, *result.folder.glob("*.pth"), *(result.folder / "inference").iterdir()):
        assert str(data.parents[3]).encode() not in file.read_bytes(), file
    assert "trainer" not in torch.load(small)
    with pytest.raises(sunet.InputError, match="would be lost"):
        sunet.export(small, result.checkpoint)


def test_an_export_is_a_third_of_a_checkpoint_and_scores_alike(checkpoint, scenes, tmp_path):
    """The second checkpoint has one moment for each weight, as SGD's have."""
    content, frozen = torch.load(checkpoint), tmp_path / "frozen.pth"
    for moments in content["trainer"]["_trainer"]["optimizer"]["state"].values():
        del moments["exp_avg_sq"]
    torch.save(content, frozen)
    expected = sunet.evaluate(checkpoint, scenes)["PQ"]
    for source in (checkpoint, frozen):
        small = sunet.export(source, tmp_path / "small.pth")
        assert small.stat().st_size < 0.335 * source.stat().st_size
        assert sunet.evaluate(small, scenes)["PQ"] == pytest.approx(expected, abs=1)
