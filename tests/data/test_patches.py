import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from detectron2.structures import BitMasks

import sunet
from sunet.data.crops import Crop, Source
from sunet.data.loaders import train_batches
from sunet.data.patches import Donors, cut_patch, paste
from sunet.io.coco_panoptic import ids_to_rgb
from sunet.structures.labels import LabelSpace
from tests.support import read_all, save_ids, street_ids, write_panoptic

SETTINGS = {
    "SEED": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 1,
    "INPUT.MIN_SIZE_TRAIN": (240, 240),
}


def samples(datasets, labels, count, settings=None, first=0):
    cfg = sunet.get_config("sunet_finetune", SETTINGS | (settings or {}))
    return [s for (s,) in itertools.islice(train_batches(cfg, datasets, labels, first), count)]


def painted_set(folder, thing="car", brightness=180):
    """Void, road, sky and things have the brightnesses 0, 60, 120 and `brightness`."""

    def edit(content):
        content["categories"][0]["name"] = thing
        for n, image in enumerate(content["images"]):
            image["file_name"] = f"{n}.png"

    path = write_panoptic(folder, 2, edit)
    levels = {0: 0, 2: 60, 1: 120, 300: brightness, 70000: brightness}
    for n in range(2):
        save_ids(folder / "set" / f"{n}.png", np.vectorize(levels.get)(street_ids()))
    return read_all(path)[0]


@pytest.mark.parametrize("augmentations", [[], ["turns"]])
def test_patches_bring_their_labels_and_their_own_objects(tmp_path, augmentations):
    dataset = painted_set(tmp_path)
    found = samples([dataset], dataset.labels, 10, {"SUNET.INPUT.AUGMENTATIONS": augmentations})
    assert np.mean([len(sample["instances"]) for sample in found]) > 4  # A picture has two.
    for sample in found:
        instances, labels = sample["instances"], sample["sem_seg"]
        masks = instances.gt_masks.tensor
        assert ((sample["image"][0] / 60).round() - 1 == labels).float().mean() > 0.95
        assert torch.equal(instances.gt_boxes.tensor, BitMasks(masks).get_bounding_boxes().tensor)
        assert masks.sum(dim=0).max() == 1 and (labels[masks.any(dim=0)] == 2).all()


def test_patches_stay_within_their_data_set(tmp_path):
    """Sets may differ in what an unlabelled pixel means, and in the classes that they label."""
    sets = [painted_set(tmp_path / "a"), painted_set(tmp_path / "b", "bus", 240)]
    joint = LabelSpace([*sets[0].labels.categories, replace(sets[1].labels.things[0], id=4)])
    seen = {
        (tuple(sample["instances"].gt_classes.unique().tolist()), int(sample["image"].max()))
        for sample in samples(sets, joint, 12)
    }
    assert seen == {((0,), 180), ((1,), 240)}


def test_a_resumed_run_gets_the_same_patches(tmp_path):
    dataset = painted_set(tmp_path)
    whole = samples([dataset], dataset.labels, 5)
    resumed = samples([dataset], dataset.labels, 2, {"DATALOADER.NUM_WORKERS": 2}, first=3)
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip(whole[3:], resumed, strict=True))


def test_a_class_with_81_times_the_objects_is_drawn_three_times_as_often():
    np.random.seed(0)
    drawn = Counter(map(tuple, Donors([[7] * 27, [], [9] + [7] * 54], 8000).draw()))
    shares = {pair: count / 8000 for pair, count in drawn.items()}
    assert shares == pytest.approx({(0, 7): 0.25, (2, 7): 0.5, (2, 9): 0.25}, abs=0.02)
    assert Donors([[], []], 4).draw() == []


@pytest.mark.parametrize(("megapixels", "images"), [(0.5, 4), (2, 2), (12, 1)])
def test_a_large_picture_gives_several_patches_for_one_decoding(megapixels, images):
    np.random.seed(0)
    donors = Donors([[2 * n, 2 * n + 1] for n in range(500)], 4, megapixels * 1e6)
    draws = [donors.draw() for _ in range(30)]
    assert max(len({image for image, _ in drawn}) for drawn in draws) == images
    assert all(id // 2 == image for drawn in draws for image, id in drawn)
    assert max(len({id for _, id in drawn}) for drawn in draws) == min(2 * images, 4)


def source_of(*boxes):
    """A 240×320 image whose nth box is an object of class n."""
    ranks = np.zeros((240, 320), np.int32)
    for rank, (x0, y0, x1, y1) in enumerate(boxes, 1):
        ranks[y0:y1, x0:x1] = rank
    numbers, colours = np.arange(len(boxes) + 1), ids_to_rgb(ranks)
    return Source(colours, colours, numbers, numbers[1:], numbers[1:], np.float32(boxes))


@pytest.mark.parametrize(
    ("box", "area"),
    [((150, 100, 170, 130), 600), ((0, 0, 320, 240), 3840), ((0, 100, 320, 110), 800)],
)
def test_an_object_keeps_its_size_unless_it_would_fill_the_crop(box, area):
    patch = cut_patch(source_of(box), 1, (240, 320), sunet.get_config("sunet_finetune", SETTINGS))
    assert (patch.segments == 1).sum() == pytest.approx(area, rel=0.03)


def test_nothing_is_shrunk_where_all_pictures_keep_one_scale():
    settings = {"SUNET.INPUT.SAME_SCALE": True, "SUNET.INPUT.TRAINED_ON": [[240, 320]] * 2}
    cfg = sunet.get_config("sunet_finetune", SETTINGS | settings)
    source = source_of((150, 100, 170, 130), (0, 0, 100, 100))
    assert (cut_patch(source, 1, (240, 320), cfg).segments == 1).sum() == 600
    assert cut_patch(source, 2, (240, 320), cfg) is None


def test_shrinking_makes_no_dust_of_a_wire_or_of_small_neighbours():
    cfg = sunet.get_config("sunet_finetune", SETTINGS)
    assert cut_patch(source_of((0, 100, 320, 103)), 1, (240, 320), cfg) is None
    tray = source_of((0, 0, 320, 240), (50, 50, 60, 60), (100, 100, 160, 160))
    assert cut_patch(tray, 1, (240, 320), cfg).is_object.tolist() == [False, True, False, True]


def test_an_augmentation_that_sets_the_size_does_not_blow_a_patch_up(monkeypatch):
    monkeypatch.setattr("sunet.data.patches.build_variations", lambda _: [T.Resize((240, 320))])
    cfg = sunet.get_config("sunet_finetune", SETTINGS)
    patch = cut_patch(source_of((150, 100, 170, 130)), 1, (240, 320), cfg)
    assert (patch.segments == 1).sum() == 600


def test_a_neighbours_sliver_is_no_object():
    source = source_of((100, 100, 120, 120), (120, 100, 320, 120), (95, 100, 100, 120))
    patch = cut_patch(source, 1, (240, 320), sunet.get_config("sunet_finetune", SETTINGS))
    assert np.unique(patch.segments).tolist() == [0, 1, 2, 3]
    assert patch.is_object.tolist() == [False, True, False, True]


def test_a_patch_avoids_objects_and_leaves_the_source_as_it_was():
    def plain(segments):
        return Crop(ids_to_rgb(segments), segments, np.arange(2), np.array([False, True]))

    np.random.seed(0)
    crop = plain(np.repeat([[0] * 60 + [1] * 40], 50, axis=0))
    for _ in range(10):
        pasted = paste(crop, plain(np.ones((8, 8), int)))
        assert np.bincount(pasted.segments.ravel()).tolist() == [3000 - 64, 2000, 0, 64]
    assert np.array_equal(crop.picture, ids_to_rgb(crop.segments)) and crop.segments.max() == 1
    assert paste(crop, plain(np.ones((51, 8), int))) is crop
