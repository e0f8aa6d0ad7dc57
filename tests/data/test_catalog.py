"""Finding a data set's format and splits, registered names, users' formats, and EXIF turns."""

import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from PIL import Image
from pycocotools import mask as rle

from sunet.data.catalog import objects_per_image, open_dataset, own_validation_split
from sunet.data.formats import FORMATS, Format, coco, register_format
from sunet.data.records import Dataset, ReadOptions, make_record, read_record_picture
from sunet.data.survey import check_dataset
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import BACKGROUND, Meaning, Panoptic
from sunet.utils.errors import InputError
from tests.data.layouts import areas, put, rectangle, write_instances, write_labelme
from tests.support import read_all, save_ids, save_picture, street_ids, write_panoptic


def test_not_a_data_set_says_what_was_found_and_what_would_be_read(tmp_path):
    save_picture(tmp_path / "photos" / "a.jpg")
    put(tmp_path / "boxes" / "a.xml", "<annotation/>")
    with pytest.raises(InputError, match=r"(?s)1 \.xml.*boxes/, photos/.*yolo: .*labelme: "):
        open_dataset(tmp_path)
    write_instances(tmp_path / "unzipped")
    with pytest.raises(InputError, match=r"holds one. Give .*unzipped"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match=r"--format coco is unknown.*coco_panoptic"):
        open_dataset(tmp_path, ReadOptions(format="coco"))


def test_a_folders_own_splits_are_used_and_share_their_classes(tmp_path):
    write_labelme(tmp_path / "train")
    write_labelme(tmp_path / "valid", [{"label": "road", "points": rectangle(0, 0, 9, 9)}], "b")
    write_labelme(tmp_path / "extra", name="c")
    train = open_dataset(tmp_path, ReadOptions(split="train", stuff=("road",)))
    val = own_validation_split(train, ReadOptions(known=train.labels))
    assert [[record["name"] for record in d.records] for d in (train, val)] == [["a"], ["b"]]
    assert val.labels == train.labels == read_all(tmp_path, stuff=("road",))[0].labels
    assert "extra/" in train.notes[0]


def test_a_test_folder_is_not_trained_on(tmp_path):
    write_labelme(tmp_path / "train")
    write_labelme(tmp_path / "test", name="b")
    dataset = open_dataset(tmp_path, ReadOptions(split="train", stuff=()))
    assert [record["name"] for record in dataset.records] == ["a"] and "test/" in dataset.notes[0]


def test_an_error_of_ours_is_not_told_as_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(coco, "read_color", lambda value: {}["a bug"])
    with pytest.raises(KeyError):
        open_dataset(write_panoptic(tmp_path))


def decode_array(record, labels):
    ids = np.where(np.load(record["pan_seg_file_name"]), 1, record["unlabelled"])
    return Panoptic(ids.astype(np.int32), {1: Meaning(labels.things[0])})


class Arrays(Format):
    name = "arrays"

    def detect(self, path, options):
        return any(path.glob("*.npy"))

    def read(self, path, options):
        records = [
            make_record(f.with_suffix(".png"), f.stem, decode_array, f) for f in path.glob("*.npy")
        ]
        return Dataset(str(path), self.name, LabelSpace([Category.named(5, "spot", True)]), records)


def test_a_users_format_gets_splits_sizes_and_background(tmp_path, request):
    request.addfinalizer(lambda: FORMATS.pop(Arrays.name))
    register_format(Arrays)
    for split in ("train", "val"):
        np.save(save_picture(tmp_path / split / "a.png").with_suffix(""), np.eye(48, 64))
    dataset, (truth,) = read_all(tmp_path)
    assert dataset.has_validation and dataset.records[0]["width"] == 64
    assert truth.ids[0, 1] == BACKGROUND and objects_per_image(dataset) == [[5]]
    assert check_dataset(str(tmp_path), ReadOptions()).splits["val"].classes[0].areas[1] == 48


@pytest.fixture
def name():
    yield "the_users_set"
    DatasetCatalog.remove("the_users_set")
    MetadataCatalog.remove("the_users_set")


def test_a_set_from_register_coco_instances(tmp_path, name):
    images = [{"id": 1, "file_name": "a.jpg", "height": 48, "width": 64}]
    path = write_instances(tmp_path, images=images, info={})
    content = json.loads(path.read_text())
    content["annotations"] = [a | {"bbox": [0, 0, 1, 1]} for a in content["annotations"]]
    register_coco_instances(name, {}, str(put(path, content)), str(tmp_path))
    for stuff in (None, ("road",)):
        (ours, (truth,)), (direct, (expected,)) = (
            read_all(name, stuff=stuff),
            read_all(path, stuff=stuff or ()),
        )
        assert ours.labels == direct.labels and np.array_equal(truth.ids, expected.ids)


def test_registered_dicts_of_objects_and_semantic_masks(tmp_path, name):
    outline = np.ravel(rectangle(0, 0, 10, 10)).astype(np.float32)
    masks = [[list(outline)], rle.encode(np.asfortranarray(np.eye(48, 64, 12, dtype=np.uint8)))]
    entry = {
        "file_name": str(save_picture(tmp_path / "a.jpg")),
        "annotations": [{"category_id": np.int64(1), "segmentation": mask} for mask in masks],
    }
    DatasetCatalog.register(name, lambda: [entry])
    MetadataCatalog.get(name).set(thing_classes=["cat", "dog"], stuff_classes=["things", "grass"])
    assert areas(read_all(name)[1][0]) == [("dog", 48), ("dog", 100)]
    assert not check_dataset(name, ReadOptions()).problems
    entry["sem_seg_file_name"] = put(tmp_path / "a.png", np.ones((48, 64), np.uint8))
    assert areas(read_all(name)[1][0]) == [("dog", 48), ("dog", 100), ("grass", 48 * 64 - 148)]


def test_registered_panoptic_dicts(tmp_path, name):
    save_ids(tmp_path / "a.png", street_ids())
    listed = [(1, 1, False), (2, 0, False), (300, 0, True), (70000, 0, True)]
    entry = {
        "file_name": str(save_picture(tmp_path / "a.jpg")),
        "pan_seg_file_name": str(tmp_path / "a.png"),
        "segments_info": [dict(zip(("id", "category_id", "isthing"), row)) for row in listed],
    }
    DatasetCatalog.register(name, lambda: [entry])
    MetadataCatalog.get(name).set(thing_classes=["car"], stuff_classes=["road", "sky"])
    assert areas(read_all(name)[1][0]) == [
        ("car", 300),
        ("car", 375),
        ("road", 1193),
        ("sky", 1180),
    ]


def write_turned(folder, sizes):
    """Photos that are stored 64×48, by their EXIF orientation, with the size that COCO states."""
    images, stored = [], np.asarray(Image.open(save_picture(folder / "a.png")))
    for orientation, (width, height) in sizes.items():
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(stored).save(folder / f"{orientation}.png", exif=exif)
        images.append(
            {"id": orientation, "file_name": f"{orientation}.png", "width": width, "height": height}
        )
    outline = [np.ravel(rectangle(0, 0, 9, 9)).tolist()]
    annotations = [{"image_id": id, "category_id": 1, "segmentation": outline} for id in sizes]
    return write_instances(folder, annotations, images=images), stored


@pytest.mark.parametrize(("size", "turns"), [((64, 48), [0, 0]), ((48, 64), [2, -1])])
def test_a_quarter_turn_shows_how_a_set_was_labelled(tmp_path, size, turns):
    path, stored = write_turned(tmp_path, {3: (64, 48), 6: size})
    for record, turn in zip(read_all(path, stuff=())[0].records, turns, strict=True):
        assert np.array_equal(read_record_picture(record), np.rot90(stored, turn))


def test_half_turns_alone_need_the_users_word(tmp_path):
    path, stored = write_turned(tmp_path, {3: (64, 48)})
    (problem,) = open_dataset(path, ReadOptions(stuff=())).problems
    assert "EXIF" in problem.cause and "--exif" in problem.fix
    for exif, turn in (("apply", 2), ("ignore", 0)):
        (record,) = read_all(path, stuff=(), exif=exif)[0].records
        assert np.array_equal(read_record_picture(record), np.rot90(stored, turn))
