import gc
import json
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from PIL import Image, ImageOps

import sunet
from sunet.checkpoint.weights import read_weights
from sunet.demo.scenes import write_scenes
from sunet.inference.tta import merge_views
from sunet.io.pictures import picture_size, read_picture
from sunet.modeling.evidence import Evidence
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.segments import Panoptic
from tests.support import read_all, write_panoptic


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return sunet.Predictor(checkpoint)


def test_results_describe_their_ids(predictor, scene):
    result = predictor(scene)
    assert result.ids.shape == (128, 256)
    assert {"car", "road", "sky"} <= {segment.name for segment in result.segments}
    for segment in result.segments:
        rows, columns = np.nonzero(result.ids == segment.id)
        assert segment.area == len(rows)
        assert segment.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert (segment.category == 26) == (segment.name == "car")
        assert (segment.score is not None) == segment.isthing


def test_every_form_of_input_gives_the_same(predictor, scene):
    image, expected = Image.open(scene), predictor(scene).ids
    many = predictor([str(scene), image, np.asarray(image), np.asarray(image.convert("RGBA"))])
    many += predictor(np.stack([np.asarray(image)] * 2)) + predictor(path for path in [scene])
    assert len(many) == 7 and all(np.array_equal(result.ids, expected) for result in many)
    for wrong in (
        np.zeros((8, 8, 3)),
        np.zeros((3, 8, 8), np.uint8),
        torch.zeros(3, 8, 8),
        "absent.jpg",
    ):
        with pytest.raises(sunet.InputError):
            predictor(wrong)


@pytest.mark.parametrize("size", [(1, 1), (1, 6000), (700, 2)])
def test_extreme_shapes(predictor, size):
    assert predictor(np.zeros((*size, 3), np.uint8)).draw().size == size[::-1]


def test_pictures_are_read_as_a_viewer_shows_them(scene, tmp_path):
    image = Image.open(scene)
    grey, exif = np.asarray(image.convert("L")), Image.Exif()
    exif[0x0112] = 6
    see_through = image.convert("RGBA")
    see_through.paste((9, 9, 9, 0), (0, 0, 50, 50))
    on_white = image.copy()
    on_white.paste("white", (0, 0, 50, 50))
    cases = {
        "grey.png": (image.convert("L"), {}, image.convert("L")),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, image.convert("L")),
        "palette.png": (image.quantize(), {}, image.quantize()),
        "alpha.png": (see_through, {}, on_white),
        "float.tif": (Image.fromarray(grey.astype(np.float32) / 255), {}, image.convert("L")),
        "turned.tif": (image.rotate(90, expand=True), {"exif": exif}, image),
        "cmyk.tif": (image.convert("CMYK"), {}, image),
        "turned.png": (image.rotate(90, expand=True), {"exif": exif}, image),
    }
    for name, (stored, options, shown) in cases.items():
        stored.save(tmp_path / name, **options)
        assert np.array_equal(read_picture(tmp_path / name), shown.convert("RGB")), name
        assert picture_size(tmp_path / name) == (128, 256)
    image.save(tmp_path / "phone.jpg", exif=exif)
    assert np.array_equal(
        read_picture(tmp_path / "phone.jpg"),
        ImageOps.exif_transpose(Image.open(tmp_path / "phone.jpg")),
    )


def test_a_large_picture_is_scaled_for_the_network_and_labelled_at_full_size(predictor, scene):
    small, large = (
        predictor(scene),
        predictor(Image.open(scene).resize((2560, 1280), Image.BICUBIC)),
    )
    classes = [
        r.panoptic.paint({s.id: s.category for s in r.segments}, 0, int) for r in (small, large)
    ]
    assert (
        large.ids.shape == (1280, 2560) and (classes[0] == classes[1][5::10, 5::10]).mean() > 0.95
    )


def test_a_result_draws_and_saves_itself(predictor, scene, tmp_path):
    result = predictor(scene)
    result.save(tmp_path / "overlay.png")
    assert np.array_equal(Image.open(tmp_path / "overlay.png"), result.draw())
    result.save(tmp_path / "folder")
    (saved,) = read_all(next((tmp_path / "folder").glob("*.json")))[1]
    assert np.array_equal(saved.ids, result.ids) and saved.segments == result.segments
    with pytest.raises(sunet.InputError, match="picture itself"):
        result.save(scene)


def test_overrides_apply(checkpoint, scene):
    strict = sunet.Predictor(
        checkpoint, overrides=["MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH", 1]
    )
    assert strict(scene).segments and not any(segment.isthing for segment in strict(scene).segments)


def scores(run, checkpoint, data, out, *options):
    run("eval", checkpoint, data, "--out", out, *options)
    report = json.loads((out / "report.json").read_text())
    return {task: report[task] for task in ("panoptic_seg", "segm", "sem_seg")}


@pytest.mark.parametrize("fusion", ["PanopticHead", "AdaptiveFusion"])
def test_augmentation(checkpoint, scenes, tmp_path, run, fusion):
    model = (run, checkpoint, scenes, tmp_path, "--set", "SUNET.FUSION.NAME", fusion)
    plain = scores(*model)
    for sizes in (("SUNET.INPUT.TTA_SCALES", "[1.0]"), ("TEST.AUG.MIN_SIZES", "(128,)")):
        assert scores(*model, "--tta", "--set", "TEST.AUG.FLIP", "False", "--set", *sizes) == plain
    augmented = scores(*model, "--tta")
    assert augmented != plain and augmented["panoptic_seg"]["PQ"] > plain["panoptic_seg"]["PQ"] - 8


def test_views_are_aligned_before_they_are_averaged():
    """Each view sees the ramp x / width, whatever its size, padding and mirroring."""

    def view(height, width, flipped):
        ramp = (torch.arange(32) + 0.5) * 4 / width
        values = (1 - ramp if flipped else ramp).expand(2, 16, 32)
        box = torch.tensor(
            [0.6, 0.2, 0.9, 0.5] if flipped else [0.1, 0.2, 0.4, 0.5]
        ) * torch.tensor([width, height] * 2)

        def masks(boxes, classes):
            torch.testing.assert_close(boxes.tensor, box.expand(len(boxes), 4))
            columns = torch.arange(28.0).expand(len(boxes), 28, 28)
            return columns.flip(2) if flipped else columns

        return Evidence(
            SemanticLogits(values, 4, (height, width), 1),
            box.view(1, 1, 4),
            torch.ones(1, 2),
            masks,
        ), flipped

    views = [view(60, 118, False), view(60, 118, True), view(41, 81, False), view(41, 81, True)]
    merged, frame = merge_views(views), views[0][0]
    torch.testing.assert_close(merged.semantic.values[..., 1:28], frame.semantic.values[..., 1:28])
    torch.testing.assert_close(merged.boxes, frame.boxes.expand(4, 1, 4))
    assert torch.equal(merged.mask_logits(Boxes(frame.boxes[0]), None)[0, 0], torch.arange(28.0))


def test_classes_that_a_data_set_lacks_are_never_predicted(predictor, scene, tmp_path):
    dataset, _ = read_all(write_panoptic(tmp_path))
    found = {(s.name, s.category) for s in predictor.adapted_to(dataset)(scene).segments}
    assert found == {("car", 3), ("road", 7), ("sky", 9)}


def test_many_evaluations_leave_nothing_behind(checkpoint, tmp_path, run):
    write_scenes(tmp_path, "val", 1)

    def leftovers(evaluations):
        for _ in range(evaluations):
            run("eval", checkpoint, tmp_path, "--set", "DATALOADER.NUM_WORKERS", 1)
        gc.collect()
        tensors = sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())
        threads = [t for t in threading.enumerate() if "QueueFeeder" not in t.name]
        return tensors, len(threads), len(multiprocessing.active_children())

    assert leftovers(1) == leftovers(19)


def test_the_fast_paths_give_what_the_plain_model_gives(checkpoint, scenes):
    weights, fp32 = read_weights(checkpoint), ["SUNET.PRECISION", "fp32"]
    weights.config.merge_from_list([*fp32, "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"])
    plain = build_model(weights.config).eval()
    plain.load_state_dict(weights.tensors)
    folded, bf16 = (
        sunet.Predictor(checkpoint, fp32),
        sunet.Predictor(checkpoint, ["SUNET.PRECISION", "bf16"]),
    )
    compiled = sunet.Predictor(checkpoint, fp32, compile=True)
    for number, path in enumerate(sorted((scenes / "leftImg8bit" / "val").rglob("*.png"))):
        expected = Panoptic.from_output(plain([folded.prepare(path)[1]])[0], folded.labels)
        # Only the first picture may compile: the others have other detections, but its size.
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            for predictor, agreement in ((folded, 0.999), (compiled, 0.999), (bf16, 0.98)):
                overlaps = expected.runs.overlaps(predictor(path).panoptic.runs)
                best = [
                    max(n for (a, _), n in overlaps.items() if a == id) for id in expected.runs.ids
                ]
                assert sum(best) > agreement * expected.ids.size
