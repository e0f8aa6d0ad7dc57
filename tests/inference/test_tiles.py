"""Large pictures: their scale, their tiles, and the seams between those."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import sunet
from sunet.evaluation.pq import match_segments, summarize
from sunet.inference.large_pictures import find_scale
from sunet.inference.tiles import predict_in_tiles, tile_grid
from sunet.io.video import VideoWriter
from sunet.structures.segments import Meaning, Panoptic
from tests.data.conversions import to_coco
from tests.support import read_all


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(8, 120))
def test_the_cores_of_the_tiles_hold_each_pixel_once(height, width, side):
    counts = np.zeros((height, width), int)
    for tile in tile_grid((height, width), side):
        assert max(counts[tile.window].shape) <= side
        counts[tile.window][tile.core] += 1
    assert (counts == 1).all()


def oracle(truth):
    """A flawless model for a map in which 1 and 2 are stuff, and the other ids objects."""

    def predict(window):
        found, ids = np.unique(truth[window], return_inverse=True)
        segments = [
            {"id": n, "isthing": bool(id > 2), "category_id": int(id % 2)}
            | ({"score": 0.9} if id > 2 else {})
            for n, id in enumerate(found, 1)
        ]
        return {"panoptic_seg": (torch.from_numpy(ids + 1), segments), "confidence": 0.5}

    return predict


@pytest.mark.parametrize("seed", range(4))
def test_flawless_tiles_join_into_the_whole_truth(seed):
    """Objects touch, cross seams and corners, and one runs through many tiles in a U."""
    random, truth = np.random.default_rng(seed), np.ones((200, 310), np.int32)
    truth[120:] = 2
    for id, (top, left) in enumerate(np.ndindex(9, 14), 4):
        height, width = random.integers(3, 23, 2)
        truth[22 * top + 2 :, 22 * left + 2 :][:height, :width] = id
    truth[10:190, 40:44] = truth[10:190, 250:254] = truth[186:190, 40:254] = 3
    output = predict_in_tiles(oracle(truth), truth.shape, 64)
    ids, segments = output["panoptic_seg"]
    pairs = np.unique([truth.ravel(), ids.numpy().ravel()], axis=1)
    assert pairs.shape[1] == len(np.unique(truth)) == len(segments)
    assert [s["area"] for s in segments] == ids.flatten().bincount()[1:].tolist()
    assert output["confidence"] == pytest.approx(0.5)


@pytest.fixture(scope="module")
def mosaic(demo, tmp_path_factory):
    """24 scenes as one picture: the data set of it, and the car PQ that they get one by one."""
    dataset, truths = read_all(demo / "scenes")
    folder, maps, meanings = tmp_path_factory.mktemp("mosaic"), [], {}
    for n, truth in enumerate(truths[:24], 1):
        new = {s.id: s.id + 100_000 * n * s.isthing for s in truth.segments}
        meanings |= {new[s.id]: Meaning(dataset.labels.by_id[s.category]) for s in truth.segments}
        maps.append(truth.paint(new, 0, np.int32))
    pictures = [np.asarray(Image.open(record["file_name"])) for record in dataset.records[:24]]

    def joined(parts):
        return np.vstack([np.hstack(parts[first : first + 4]) for first in range(0, 24, 4)])

    Image.fromarray(joined(pictures)).save(folder / "mosaic.png")
    record = {"file_name": folder / "mosaic.png", "image_id": 1, "height": 768, "width": 1024}
    whole = type(dataset)("", "", dataset.labels, [record])
    results = sunet.Predictor(demo)(pictures)
    outcomes = [
        o for pair in zip(truths, results) for o in match_segments(pair[0], pair[1].panoptic)
    ]
    data = to_coco(whole, [Panoptic(joined(maps), meanings)], folder / "data", "panoptic")
    return data, summarize(outcomes, dataset.labels)["PQ-car"]


@pytest.mark.parametrize("suffix", [".pth", ".onnx"])
def test_a_wider_view_keeps_its_objects(checkpoint, mosaic, tmp_path, caplog, suffix):
    (data, one_by_one), model = mosaic, sunet.export(checkpoint, tmp_path / f"model{suffix}")
    with caplog.at_level("INFO", "sunet"):
        scores = sunet.evaluate(model, data, overrides=["SUNET.INPUT.TILE", 600])
    assert "a wider view" in caplog.text and scores["PQ-car"] > 0.9 * one_by_one
    assert scores["AP-car"] > 40 and scores["IoU-car"] > 60


def test_the_scale_can_be_fixed(checkpoint, mosaic):
    data, one_by_one = mosaic
    right, wrong = (sunet.evaluate(checkpoint, data, scale=scale)["PQ-car"] for scale in (1, 0.2))
    assert right > 0.9 * one_by_one > 4 * wrong
    with pytest.raises(sunet.InputError, match="--scale"):
        sunet.evaluate(checkpoint, data, scale=-1)


def test_any_frame_gets_the_scale_of_its_videos_first(checkpoint, mosaic, scene, tmp_path, caplog):
    wide = np.array(Image.open(mosaic[0].parents[2] / "mosaic.png"))[:512]
    sharp = np.array(Image.open(scene).resize((1024, 512), Image.BICUBIC))
    with closing(VideoWriter(video := tmp_path / "zooming.mp4", 10)) as writer:
        writer.add(sharp)
        writer.add(wide)
    model = sunet.Predictor(checkpoint).model
    with caplog.at_level("INFO", "sunet"):
        model.segment([model.prepare(wide, video)])
        assert "as sharp as" in caplog.text and "a wider view" not in caplog.text
        model.segment([model.prepare(wide)])
        assert "a wider view" in caplog.text


@pytest.mark.parametrize(("spacing", "expected"), [(8, 1), (400, 0.125)])
def test_a_crowd_is_not_taken_for_a_sharper_picture(spacing, expected):
    """The model sees stripes if they are 4 to 100 pixels wide, and doubts its narrow ones."""
    ours = {"SAME_SCALE": True, "TRAINED_ON": [[256, 256]] * 2, "OUTLINES": 0.02}
    settings = {f"SUNET.INPUT.{key}": value for key, value in ours.items()}
    cfg = sunet.get_config("sunet_finetune", settings | {"INPUT.MIN_SIZE_TEST": 256})

    def look(window, scale):
        width = spacing * scale
        classes = torch.arange(400) // (width if 4 <= width <= 100 else 200) % 2
        sure = 0.7 if 4 <= width < 10 else 0.99
        first = torch.where(classes == 0, sure, 1 - sure).expand(400, 400)
        return SimpleNamespace(probabilities=torch.stack([first, 1 - first]), stride=1)

    assert find_scale(look, np.zeros((2048, 2048, 3), np.uint8), cfg) == expected


def test_a_sharper_picture_is_shrunk(checkpoint, scene):
    predictor, picture = sunet.Predictor(checkpoint), Image.open(scene)
    small, large = predictor([picture, picture.resize((1024, 512), Image.BICUBIC)])
    classes = [
        r.panoptic.paint({s.id: s.category for s in r.segments}, 0, int) for r in (small, large)
    ]
    assert (classes[0] == classes[1][2::4, 2::4]).mean() > 0.95
