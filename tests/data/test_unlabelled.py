"""What pixels and pictures without a label are taken to be."""

import numpy as np
import pytest

from sunet.data.catalog import open_dataset
from sunet.data.checks import check_before_training
from sunet.data.records import ReadOptions
from sunet.data.survey import check_dataset
from sunet.evaluation.pq import match_segments
from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.structures.segments import BACKGROUND, VOID, Meaning, Panoptic
from sunet.structures.standard_labels import CITYSCAPES
from sunet.utils.errors import InputError
from tests.data.layouts import areas, rectangle, write_instances, write_labelme
from tests.support import read_all, save_picture, write_panoptic


def shapes(*labelled_boxes):
    return [{"label": label, "points": rectangle(*box)} for label, box in labelled_boxes]


CELLS = shapes(("car", (0, 0, 9, 9)), ("car", (11, 0, 20, 9)))


def test_among_things_alone_every_unlabelled_pixel_is_background(tmp_path):
    dataset, (truth,) = read_all(write_labelme(tmp_path, CELLS), stuff=())
    assert dataset.labels.background
    assert np.count_nonzero(truth.ids == BACKGROUND) == 48 * 64 - 200
    # A blob around one cell, and an invented object.
    ids = np.zeros((48, 64), dtype=np.int32)
    ids[:30, :11], ids[35:, 40:] = 1, 2
    car = Meaning(dataset.labels.things[0])
    outcomes = match_segments(truth, Panoptic(ids, {1: car, 2: car}))
    assert sorted(outcome.kind for outcome in outcomes) == ["fn", "fn", "fp", "fp"]


def test_a_partly_labelled_scene_has_a_background_class_unless_told_otherwise(tmp_path):
    path = write_labelme(tmp_path)
    dataset, (truth,) = read_all(path, stuff=("road",))
    assert dataset.labels.stuff[0] == UNLABELLED and (truth.ids[:20] == BACKGROUND).all()
    dataset, (truth,) = read_all(path, stuff=("road",), unlabelled="ignore")
    assert not dataset.labels.background and (truth.ids[:20] == VOID).all()


def test_the_void_of_panoptic_files_is_background_only_without_stuff_or_on_request(tmp_path):
    def only_things(content):
        for category in content["categories"]:
            category["isthing"] = 1

    path = write_panoptic(tmp_path / "scene")
    assert read_all(path)[1][0].ids[-1, 0] == VOID
    assert read_all(path, unlabelled="background")[1][0].ids[-1, 0] == BACKGROUND
    path = write_panoptic(tmp_path / "things", edit=only_things)
    assert read_all(path)[1][0].ids[-1, 0] == BACKGROUND


def test_check_says_what_it_took_unlabelled_pixels_to_be(tmp_path):
    drawn = check_dataset(str(write_labelme(tmp_path / "a", CELLS)), ReadOptions(stuff=()))
    assert "Unlabelled pixels are background" in str(drawn)
    assert drawn.splits["all"].background_share == 1 - 200 / (48 * 64)
    panoptic = check_dataset(str(write_panoptic(tmp_path / "b")), ReadOptions())
    assert "Unlabelled pixels are void" in str(panoptic)
    assert panoptic.splits["all"].void_share == 24 / (48 * 64)


def test_labelmes_background_cuts_earlier_shapes_and_its_ignore_covers_all(tmp_path):
    drawn = shapes(
        ("__ignore__", (60, 0, 63, 47)),
        ("road", (0, 0, 63, 47)),
        ("car", (0, 0, 19, 19)),
        ("_background_", (5, 5, 7, 7)),
        ("_background_", (30, 0, 49, 19)),
        ("car", (30, 0, 39, 9)),
    )
    (truth,) = read_all(write_labelme(tmp_path, drawn), stuff=("road",))[1]
    assert areas(truth) == [("car", 100), ("car", 391), ("road", 48 * 60 - 800)]
    assert np.count_nonzero(truth.ids == BACKGROUND) == 9 + 300
    assert (truth.ids[:, 60:] == VOID).all()


@pytest.mark.parametrize(
    "known", [CITYSCAPES, LabelSpace([Category.named(4, "Car", True)]), LabelSpace([])]
)
def test_the_truth_does_not_depend_on_the_models_other_classes(tmp_path, known):
    dataset, (truth,) = read_all(write_labelme(tmp_path, CELLS), known=known)
    assert [c.name.lower() for c in dataset.labels.categories] == [UNLABELLED.name, "car"]
    assert np.count_nonzero(truth.ids == BACKGROUND) == 48 * 64 - 200


def test_pictures_without_annotations_are_left_out_unless_they_are_said_to_be_empty(tmp_path):
    save_picture(tmp_path / "b.jpg")
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    path = write_instances(tmp_path, images=images)
    assert len(read_all(path, stuff=())[1]) == 1
    said = str(check_dataset(str(path), ReadOptions(stuff=())))
    assert "1 of them without labels" in said and "--keep-empty" in said
    _, empty = read_all(path, stuff=(), keep_empty=True)[1]
    assert empty.ids.shape == (48, 64) and (empty.ids == BACKGROUND).all()
    assert not check_dataset(str(path), ReadOptions(stuff=(), keep_empty=True)).problems


def test_things_alone_cannot_be_learned_with_the_rest_ignored(tmp_path):
    options = ReadOptions(stuff=(), unlabelled="ignore")
    dataset = open_dataset(write_labelme(tmp_path, CELLS), options)
    with pytest.raises(InputError, match="--unlabelled ignore"):
        check_before_training(dataset, whole=False)
