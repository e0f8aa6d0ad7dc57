"""Roboflow, CVAT, YOLO, Label Studio and Supervisely, laid out as they export."""

import base64
import io
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from sunet.data.catalog import open_dataset, own_validation_split
from sunet.data.records import ReadOptions
from sunet.data.survey import check_dataset
from sunet.structures.segments import BACKGROUND, VOID
from sunet.utils.errors import InputError
from tests.data.layouts import areas, put, rectangle, write_instances
from tests.support import read_all, save_picture

SQUARE = "0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"  # 16×12 pixels


def both_splits(path, **options):
    """The pictures of the training split, and of the validation split that comes with it."""
    train = open_dataset(path, ReadOptions(split="train", **options))
    val = own_validation_split(train, ReadOptions(known=train.labels))
    assert not train.problems and not val.problems
    return [[r["file_name"].removeprefix(f"{path}/") for r in d.records] for d in (train, val)]


def test_roboflow_has_its_own_splits_and_no_root_class(tmp_path):
    categories = [{"id": 0, "name": "road", "supercategory": "none"}] + [
        {"id": id, "name": name, "supercategory": "road"} for id, name in ((1, "car"), (2, "road"))
    ]
    for split in ("train", "valid", "test"):
        path = write_instances(tmp_path / split, categories=categories)
        path.rename(path.with_name("_annotations.coco.json"))
    assert both_splits(tmp_path, stuff=("road",)) == [["train/a.jpg"], ["valid/a.jpg"]]
    labels = read_all(tmp_path, stuff=("road",))[0].labels
    assert [(c["id"], c["name"]) for c in labels.to_json()] == [(1, "car"), (2, "road")]


def test_cvats_capitalised_subsets_are_splits(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in ("Train", "Validation", "Test"):
        path = write_instances(tmp_path / "images" / split)
        path.rename(tmp_path / "annotations" / f"instances_{split}.json")
    assert both_splits(tmp_path, stuff=()) == [["images/Train/a.jpg"], ["images/Validation/a.jpg"]]


def write_yolo(folder, lines=f"0 {SQUARE}", config="train: images\nnames: [weed]"):
    save_picture(folder / "images" / "a.jpg")
    put(folder / "labels" / "a.txt", lines)
    return put(folder / "data.yaml", config)


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("{kind}/{split}", "path: D:\\field\ntrain: images/train\nval: images/valid"),
        ("{split}/{kind}", "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        ("{split}/{kind}", "path: ../datasets/gone\ntrain: [train]\nvalid: /content/set/valid"),
        ("{kind}/{split}", "Train: train.txt\nValidation: valid.txt"),
    ],
)
def test_yolo_layouts(tmp_path, layout, config):
    root, pictures = tmp_path / "set", []
    for split in ("train", "valid"):
        pictures.append(f"{layout.format(kind='images', split=split)}/a.jpg")
        save_picture(root / pictures[-1])
        put(root / layout.format(kind="labels", split=split) / "a.txt", f"7 {SQUARE}\r\n\r\n")
        put(root / f"{split}.txt", f"data/{pictures[-1]}\n")
    path = put(root / "any.yml", f"{config}\nnames:\n  2: yes\n  7: no\n")
    assert both_splits(root) == [[picture] for picture in pictures]
    assert areas(read_all(path)[1][0]) == [("no", 192)]


def test_an_empty_yolo_file_is_background_and_a_missing_one_is_left_out(tmp_path):
    path = write_yolo(tmp_path, f"0 {SQUARE}\n0 0.75 0.75 0.25 0.25")
    put(tmp_path / "labels" / "b.txt", "")
    for name in "bc":
        save_picture(tmp_path / "images" / f"{name}.jpg")
    dataset, (mixed, empty) = read_all(path)
    assert len(dataset.records) == 3 and (empty.ids == BACKGROUND).all()
    assert areas(mixed) == [("weed", 192)] and np.count_nonzero(mixed.ids == VOID) == 192


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("0 0.5 0.5 0.2 0.2", "only boxes"),
        (f"1 {SQUARE}", "class 1"),
        (f"0 {SQUARE} 0.93", "9 numbers"),
        ("0 10 10 20 10 20 20", "outside 0 to 1"),
        ("0 nan 0 1 0 1 1", "outside 0 to 1"),
        (f"0 {SQUARE}\n0 {SQUARE.replace('.', ',')}", "line 2"),
    ],
)
def test_doubtful_yolo_lines_are_named(tmp_path, lines, cause):
    (problem,) = open_dataset(write_yolo(tmp_path, lines)).problems
    assert cause in problem.cause


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("train: images\nnames: {0: a, 0: b}", "repeated"),
        ("train: images\nnc: 2\nnames: [a]", "`nc` is 2"),
        ("train: images\nnames: a, b", "names"),
        ("train: images\nnames: [a]\nkpt_shape: [3, 2]", "keypoints"),
        ("train: elsewhere\nnames: [a]", "no such folder"),
        ("names: [a", "not valid YAML"),
    ],
)
def test_a_doubtful_yolo_yaml_is_refused(tmp_path, config, cause):
    with pytest.raises(InputError, match=cause):
        open_dataset(write_yolo(tmp_path, config=config))


def test_real_yolo_labels_cover_the_things_of_cocos_panoptic_ones(real, tmp_path):
    root = shutil.copytree(real / "coco_yolo", tmp_path / "set")
    shutil.copytree(real / "coco" / "val2017", root / "images" / "val2017")
    (yolo, drawn), (coco, truths) = read_all(root), read_all(real / "coco")
    by_name = {record["name"]: truth for record, truth in zip(coco.records, truths)}
    agreed = covered = 0
    for record, ours in zip(yolo.records, drawn, strict=True):
        a, b = (
            p.paint({s.id: s.category for s in p.segments if s.isthing and not s.iscrowd}, 0, int)
            for p in (ours, by_name[record["name"]])
        )
        agreed, covered = agreed + ((a == b) & (b > 0)).sum(), covered + (a + b > 0).sum()
    assert agreed / covered > 0.9


def test_label_studio(tmp_path):
    value = {"points": [[25, 25], [50, 25], [50, 50], [25, 50]], "polygonlabels": ["washer"]}
    result = {"type": "polygonlabels", "original_width": 64, "original_height": 48, "value": value}
    done = [{"result": [result]}, {"result": [], "was_cancelled": True}]
    urls = {
        "a b": "/data/upload/1/0f3a9c1e-a%20b.jpg",
        "c": "/data/local-files/?d=photos/c.jpg",
        "d": "s3://bucket/d.jpg?token=1",
    }
    tasks = [{"data": {"img": url}, "annotations": done * (n != "d")} for n, url in urls.items()]
    for name in urls:
        save_picture(tmp_path / "photos" / f"{name}.jpg")
    path = put(tmp_path / "project-1.json", tasks)
    assert [areas(truth) for truth in read_all(tmp_path, stuff=())[1]] == [[("washer", 192)]] * 2
    assert not check_dataset(str(path), ReadOptions(stuff=(), keep_empty=True)).problems
    result["type"] = "brushlabels"
    with pytest.raises(InputError, match=r"Label Studio.*Brush labels to COCO"):
        open_dataset(put(path, tasks))


def test_supervisely_polygons_with_holes_and_bitmaps(tmp_path):
    bitmap, png = Image.fromarray(np.tri(4, dtype=np.uint8)), io.BytesIO()
    bitmap.putpalette([0, 0, 0, 255, 255, 255])
    bitmap.save(png, "png", transparency=0)
    data = base64.b64encode(zlib.compress(png.getvalue())).decode()
    ring = {"exterior": rectangle(0, 0, 19, 19), "interior": [rectangle(5, 5, 14, 14)]}
    objects = [
        {"classTitle": "gasket", "geometryType": "polygon", "points": ring},
        {
            "classTitle": "stain",
            "geometryType": "bitmap",
            "bitmap": {"data": data, "origin": [40, 9]},
        },
        {"classTitle": "tip", "geometryType": "point", "points": {"exterior": [[1, 1]]}},
    ]
    classes = [{"title": o["classTitle"], "shape": o["geometryType"]} for o in objects]
    put(tmp_path / "meta.json", {"classes": classes})
    for split in ("train", "val"):
        save_picture(tmp_path / split / "img" / "a.jpg")
        content = {"size": {"height": 48, "width": 64}, "objects": objects}
        put(tmp_path / split / "ann" / "a.jpg.json", content)
    assert both_splits(tmp_path, stuff=()) == [["train/img/a.jpg"], ["val/img/a.jpg"]]
    (truth,) = read_all(tmp_path, stuff=())[1]
    assert areas(truth) == [("gasket", 300), ("stain", 10)]
    assert truth.segments[1].box == (40, 9, 44, 13)
