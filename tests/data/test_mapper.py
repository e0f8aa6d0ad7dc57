import itertools

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.structures import BitMasks

import sunet
from sunet.data.augmentation import ObjectCrop, ScaleAndCrop
from sunet.data.loaders import train_batches
from sunet.data.mapper import PanopticMapper
from sunet.data.records import split_records
from tests.support import pairs, read_all, save_ids, street_ids, write_panoptic


@pytest.mark.parametrize("config", ["sunet_R50_finetune", "efficientps_B1_rvc"])
def test_targets_agree_with_each_other_on_real_images(real, config):
    dataset, _ = read_all(real / "kitti" / "val")
    mapper = PanopticMapper(sunet.get_config(config), True, labels=dataset.labels)
    assert isinstance(mapper, DatasetMapper)
    np.random.seed(0)
    for record in dataset.records[:10]:
        sample = mapper(record)
        instances, labels = sample["instances"], sample["sem_seg"]
        masks = instances.gt_masks.tensor
        assert sample["image"].shape[1:] == labels.shape == instances.image_size
        assert torch.equal(instances.gt_boxes.tensor, BitMasks(masks).get_bounding_boxes().tensor)
        assert all((labels[mask] == 11 + k).all() for mask, k in zip(masks, instances.gt_classes))


def test_labels_move_with_the_picture_and_crowds_are_no_instances(tmp_path):
    def edit(content):
        content["annotations"][0]["segments_info"][2]["iscrowd"] = 1
        content["images"][0]["file_name"] = "0.png"

    path = write_panoptic(tmp_path, 1, edit)
    brightness = {0: 0, 2: 60, 1: 120, 300: 180, 70000: 180}  # 60 for each channel, from void at -1
    save_ids(tmp_path / "set" / "0.png", np.vectorize(brightness.get)(street_ids()))
    dataset, _ = read_all(path)
    cfg = sunet.get_config("sunet_R50_finetune", ["INPUT.CROP.SIZE", [340, 440]])
    for seed in range(6):
        np.random.seed(seed)
        sample = PanopticMapper(cfg, True, labels=dataset.labels)(dataset.records[0])
        assert sample["image"].shape == (3, 340, 440) and len(sample["instances"]) == 1
        assert ((sample["image"][0] / 60).round() - 1 == sample["sem_seg"]).float().mean() > 0.95


def test_rvc_scaling_crops_to_the_pictures_own_size():
    np.random.seed(0)
    picture = np.zeros((40, 60, 3), np.uint8)
    sizes = {
        ScaleAndCrop(0.5, 2).get_transform(picture).apply_image(picture).shape[:2]
        for _ in range(60)
    }
    assert max(sizes) == (40, 60) and 20 <= min(sizes)[0] < 25


@pytest.mark.parametrize("box", [[0, 0, 5, 5], [150, 40, 170, 60], [20, 90, 200, 100]])
def test_an_object_crop_holds_as_much_of_the_object_as_fits(box):
    np.random.seed(0)
    picture = np.zeros((100, 200, 3), np.uint8)
    picture[box[1] : box[3], box[0] : box[2]] = 1

    def seen(share):
        crop = ObjectCrop("absolute", (30, 50), share)
        transforms = [crop.get_transform(picture, np.array([box])) for _ in range(30)]
        assert {t.apply_image(picture).shape for t in transforms} == {(30, 50, 3)}
        return {t.apply_image(picture)[..., 0].sum() for t in transforms}

    assert seen(1) == {min(box[2] - box[0], 50) * (box[3] - box[1])}
    assert 0 in seen(0)


def test_the_stream_of_batches_depends_on_the_seed_alone(scenes):
    dataset, _ = read_all(scenes, split="train")

    def images(first, workers, seed=3):
        settings = {"SEED": seed, "DATALOADER.NUM_WORKERS": workers, "INPUT.CROP.SIZE": [32, 32]}
        batches = train_batches(
            sunet.get_config("sunet_R50_finetune", pairs(settings)),
            [dataset],
            dataset.labels,
            first,
        )
        return torch.stack(
            [s["image"] for batch in itertools.islice(batches, 7 - first) for s in batch]
        )

    assert torch.equal(images(0, workers=0)[8:], images(4, workers=2))
    assert not torch.equal(images(0, workers=0), images(0, workers=0, seed=4))


def test_images_without_objects_are_left_out_by_the_papers_recipes(tmp_path):
    def crowds_only(content):
        for segment in content["annotations"][1]["segments_info"][2:]:
            segment["iscrowd"] = 1

    dataset, _ = read_all(write_panoptic(tmp_path, edit=crowds_only))
    cfg = sunet.get_config("sunet_R50_cityscapes", ["SEED", 0, "INPUT.MIN_SIZE_TRAIN", 48])
    batches = itertools.islice(train_batches(cfg, [dataset], dataset.labels), 6)
    assert {sample["image_id"] for batch in batches for sample in batch} == {0, 2}


def test_the_held_out_share_ignores_the_order_of_the_files():
    records = [{"name": str(n)} for n in range(50)]
    rest, held_out = split_records(records, 5)
    assert len(rest) == 45 and split_records(records[::-1], 5)[1] == held_out[::-1]


@pytest.mark.parametrize("same_scale", [False, True])
def test_a_large_picture_gives_the_crops_that_a_small_one_would(scenes, monkeypatch, same_scale):
    dataset, _ = read_all(scenes)
    settings = {"INPUT.MIN_SIZE_TRAIN": (120, 120), "INPUT.CROP.SIZE": [64, 96]}
    settings |= {"SUNET.INPUT.SAME_SCALE": same_scale, "SUNET.INPUT.TRAINED_ON": [[128, 256]] * 2}
    cfg = sunet.get_config("sunet_R50_finetune", settings)

    def samples():
        mapper = PanopticMapper(cfg, True, labels=dataset.labels)
        np.random.seed(0)
        return [mapper(record) for record in dataset.records * 2]

    expected = samples()
    monkeypatch.setattr("sunet.data.augmentation.LARGE_PICTURE", 0)
    monkeypatch.setattr("sunet.data.mapper.KEPT_FROM", 0)
    for ours, plain in zip(samples(), expected):
        assert (ours["image"].float() - plain["image"]).abs().max() <= 2
        assert (ours["sem_seg"] == plain["sem_seg"]).float().mean() > 0.97


def test_turns_give_all_eight_views_and_move_the_labels_along(tmp_path):
    path = write_panoptic(tmp_path, 1, lambda c: c["images"][0].update(file_name="0.png"))
    save_ids(tmp_path / "set" / "0.png", np.where(street_ids() >= 300, 200, 0))
    dataset, _ = read_all(path)
    settings = {"INPUT.MIN_SIZE_TRAIN": (48, 48), "SUNET.INPUT.AUGMENTATIONS": "turns,color"}
    mapper = PanopticMapper(
        sunet.get_config("sunet_R50_finetune", settings), True, labels=dataset.labels
    )
    np.random.seed(0)
    samples = [mapper(dataset.records[0]) for _ in range(60)]
    assert len({sample["sem_seg"].numpy().tobytes() for sample in samples}) == 8
    assert len({int(sample["image"].max()) for sample in samples}) > 20
    assert all(torch.equal(s["image"][0] > 80, s["sem_seg"] == 2) for s in samples)
