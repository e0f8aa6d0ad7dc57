"""The six public data sets, on trees written to their documented layouts, and their joint space."""

import csv
import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import sunet
from sunet.config import config_for_set
from sunet.data.formats.benchmarks import WILDDASH_EVALUATED, WILDDASH_FOLDS
from sunet.data.loaders import train_batches
from sunet.data.mapper import PanopticMapper
from sunet.structures.joint_labels import concept, find_channels, join
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.standard_labels import CITYSCAPES, VIPER, coco_labels
from tests.data.layouts import areas, put
from tests.support import (
    TINY,
    described,
    flags,
    pairs,
    read_all,
    save_ids,
    save_picture,
    street_ids,
    write_panoptic,
)


def write_coco_style(json_file, pngs, pictures, categories, classes, count=2):
    """`classes` are the category ids of `street_ids`' sky, road and two cars."""
    content = {"categories": categories, "images": [], "annotations": []}
    for name in (f"{json_file.parent.parent.name}{n}" for n in range(count)):
        save_picture(pictures / f"{name}.jpg")
        save_ids(pngs / f"{name}.png", street_ids())
        segments = [
            {"id": id, "category_id": c, "iscrowd": 0} for id, c in zip((1, 2, 300, 70000), classes)
        ]
        content["images"].append(
            {"id": name, "file_name": f"{name}.jpg", "height": 48, "width": 64}
        )
        content["annotations"].append(
            {"image_id": name, "file_name": f"{name}.png", "segments_info": segments}
        )
    json_file.write_text(json.dumps(content))


def vistas_categories(real, naming="readable"):
    labels = json.loads((real / "labels" / "mapillary-config-v1p2.json").read_text())["labels"][:65]
    return [
        {"id": id, "name": c[naming], "isthing": int(c["instances"])}
        for id, c in enumerate(labels, 1)
    ]


def wilddash_policy(real):
    return json.loads((real / "labels" / "wd2_unified_label_policy.json").read_text())


def write_viper(split):
    classes, instances = np.full((48, 64), 3, np.uint8), np.zeros((48, 64, 3), np.uint8)
    classes[:20], classes[40:, :8], classes[22:30, 50:] = 2, 22, 20  # sky, a void class, a crowd
    classes[25:35, 5:25], instances[25:35, 5:15], instances[25:35, 15:25] = (
        24,
        (24, 1, 2),
        (24, 2, 1),
    )
    for kind in ("cls", "inst"):
        (split / kind / "001").mkdir(parents=True)
    palette_image = Image.fromarray(classes)
    palette_image.putpalette(list(range(255, -1, -1)) * 3)
    palette_image.save(split / "cls" / "001" / "001_00010.png")
    Image.fromarray(instances).save(split / "inst" / "001" / "001_00010.png")
    for frame in ("001_00010", "001_00011"):
        save_picture(split / "img" / "001" / f"{frame}.jpg")


def write_kitti(split):
    codes = np.full((48, 64), 7 * 256, np.uint16)
    codes[:10], codes[10:20], codes[40:, :8] = 21 * 256 + 1, 21 * 256 + 2, 4 * 256
    codes[25:35, 5:25], codes[22:30, 50:] = 26 * 256 + 1, 24 * 256
    save_picture(split / "image_2" / "000000_10.png")
    (split / "instance").mkdir()
    Image.fromarray(codes).save(split / "instance" / "000000_10.png")


@pytest.fixture(scope="module")
def six(real, scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp("six")
    for split in ("training", "validation"):
        folder = root / "vistas" / split
        files = folder / "panoptic" / "panoptic_2018.json", folder / "panoptic", folder / "images"
        write_coco_style(*files, vistas_categories(real), (28, 14, 56, 56))
    for split in ("train", "val"):
        write_viper(root / "viper" / split)
    write_kitti(root / "kitti" / "training")
    folder, categories = root / "wilddash", wilddash_policy(real)["per_ds"]["wd2"]
    write_coco_style(
        folder / "panoptic.json",
        folder / "panoptic",
        folder / "images",
        categories,
        (64, 7, 48, 50),
        10,
    )
    return {name: root / name for name in ("kitti", "vistas", "viper", "wilddash")} | {
        "coco": real / "coco",
        "cityscapes": scenes,
    }


def test_cityscapes_agrees_with_its_own_converter(scenes, tmp_path):
    from cityscapesscripts.preparation.createPanopticImgs import convert2panoptic

    convert2panoptic(str(scenes / "gtFine"), str(tmp_path), setNames=["val"])
    official, expected = read_all(tmp_path / "cityscapes_panoptic_val.json")
    for path in (scenes, scenes / "leftImg8bit" / "val", scenes / "gtFine" / "val"):
        dataset, truths = read_all(path)
        assert [r["image_id"] for r in dataset.records] == [r["image_id"] for r in official.records]
        assert dataset.labels == official.labels
        assert all(
            np.array_equal(a.ids, b.ids) and a.segments == b.segments
            for a, b in zip(truths, expected)
        )


def test_cityscapes_own_panoptic_json_finds_its_pictures(scenes, tmp_path):
    from cityscapesscripts.preparation.createPanopticImgs import convert2panoptic

    root = shutil.copytree(scenes, tmp_path / "cityscapes")
    convert2panoptic(str(root / "gtFine"), setNames=["val"])
    dataset, _ = read_all(root / "gtFine" / "cityscapes_panoptic_val.json")
    pictures = sorted(map(str, (root / "leftImg8bit" / "val").rglob("*.png")))
    assert [record["file_name"] for record in dataset.records] == pictures


@pytest.mark.parametrize(
    ("picture", "mask", "factor"),
    [
        ("default/image_2/a.png", "default/instance/a.png", 256),
        (
            "imgsFine/leftImg8bit/default/a_leftImg8bit.png",
            "gtFine/default/a_gtFine_instanceIds.png",
            1000,
        ),
    ],
)
def test_an_export_in_a_benchmarks_layout_has_the_classes_that_it_lists(
    tmp_path, picture, mask, factor
):
    names = ["background", "table", *(f"fruit {n}" for n in range(2, 12))]
    put(tmp_path / "label_colors.txt", "".join(f"{n} 0 0 {name}\n" for n, name in enumerate(names)))
    codes = np.zeros((48, 64), np.uint16)
    codes[40:] = 256 if factor == 256 else 1
    codes[:5, :5], codes[:5, 5:11], codes[9:12, :4] = (
        7 * factor + 1,
        7 * factor + 2,
        11 * factor + 1,
    )
    put(tmp_path / mask, codes)
    save_picture(tmp_path / picture)
    dataset, (truth,) = read_all(tmp_path)
    assert areas(truth) == [("fruit 11", 12), ("fruit 7", 25), ("fruit 7", 30), ("table", 512)]
    assert [c.name for c in dataset.labels.stuff] == ["(unlabelled)", "table"] and not dataset.kind
    assert dataset.records[0]["file_name"] == str(tmp_path / picture)


def test_kitti_merges_stuff_and_knows_crowds(tmp_path):
    write_kitti(tmp_path / "training")
    (truth,) = read_all(tmp_path)[1]
    expected = [
        ("car", False, 200),
        ("person", True, 112),
        ("road", False, 1416),
        ("vegetation", False, 1280),
    ]
    assert [(name, crowd, area) for name, _, crowd, area, _ in described(truth)] == expected


def test_viper(tmp_path):
    write_viper(tmp_path / "val")
    (truth,) = read_all(tmp_path)[1]
    expected = [("car", False, 100)] * 2 + [
        ("person", True, 112),
        ("road", False, 1416),
        ("sky", False, 1280),
    ]
    assert [(name, crowd, area) for name, _, crowd, area, _ in described(truth)] == expected


def test_our_class_tables_are_the_organisers(real):
    rows = csv.DictReader((real / "labels" / "viper-classes.csv").read_text().splitlines())
    viper = {
        (int(r["id"]), r["classname"], r["instance_eval"] == "1")
        for r in rows
        if r["class_eval"] == "1"
    }
    assert {(c.id, c.name, c.isthing) for c in VIPER.categories} == viper
    mapping = wilddash_policy(real)["mapping"]
    for id, row in enumerate(mapping):
        target = WILDDASH_FOLDS.get(id, id)
        assert row["wd2eval_name"] == (
            mapping[target]["wd2_name"] if target in WILDDASH_EVALUATED else "unlabeled"
        )


def test_wilddash_is_folded_and_split_80_20(six):
    (train, _), (val, truths) = (
        read_all(six["wilddash"], split=split) for split in ("train", "val")
    )
    assert (len(train.records), len(val.records), len(val.labels)) == (8, 2, 26)
    assert not {r["name"] for r in train.records} & {r["name"] for r in val.records}
    # The bike lane joins the road, the bicyclist is a rider, and the bird is void.
    assert [(s.name, s.area) for s in truths[0].segments] == [("road", 1180 + 1193), ("rider", 300)]


def test_wilddash_stuff_that_is_folded_into_a_thing_class_is_a_crowd(real, tmp_path):
    categories = wilddash_policy(real)["per_ds"]["wd2"]
    things = {category["id"] for category in categories if category["isthing"]}
    source, target = next(f for f in WILDDASH_FOLDS.items() if things & set(f) == {f[1]})
    files = tmp_path / "panoptic.json", tmp_path / "panoptic", tmp_path / "images"
    write_coco_style(*files, categories, (source, 7, target, 26))
    segments = read_all(tmp_path)[1][0].segments
    assert [(s.iscrowd, s.area) for s in segments if s.category == target] == [
        (True, 1180),
        (False, 300),
    ]


@pytest.mark.parametrize("version", ["v1.2", "v2.0"])
def test_vistas_2_layout_and_size_limit(real, tmp_path, version):
    labels = tmp_path / "validation" / version / "panoptic"
    write_coco_style(
        labels / "panoptic_2018.json",
        labels,
        tmp_path / "validation" / "images",
        vistas_categories(real),
        (28, 14, 56, 56),
    )
    dataset, _ = read_all(tmp_path)
    assert (dataset.kind, len(dataset.labels.things), len(dataset.labels.stuff)) == (
        "vistas",
        37,
        28,
    )
    mapper = PanopticMapper(
        config_for_set(sunet.get_config("efficientps_B1_rvc"), "vistas"),
        False,
        labels=dataset.labels,
    )
    assert mapper(dataset.records[0])["image"].shape == (3, 48, 64)
    sample = mapper.network_input(np.zeros((3000, 4000, 3), np.uint8))
    assert (sample["image"].shape, sample["height"], sample["width"]) == (
        (3, 1440, 1920),
        3000,
        4000,
    )


@pytest.mark.parametrize("naming", ["readable", "name"])
def test_the_rvc_label_space(real, six, naming):
    vistas = LabelSpace.from_json(vistas_categories(real, naming))
    spaces = [coco_labels(), CITYSCAPES, vistas, VIPER, read_all(six["wilddash"])[0].labels]
    for order in (spaces, spaces[::-1]):
        joint = join(order)
        assert (len(joint.things), len(joint.stuff)) == (109, 77)
        assert all(len(set(find_channels(joint, space).values())) == len(space) for space in spaces)


def test_our_synonyms_join_what_the_organisers_table_joins(real):
    rows = list(csv.reader((real / "labels" / "pano_mapping.csv").read_text().splitlines()))[1:]
    concepts = [
        {concept(Category.named(0, name, True)) for name in row[1:] if name} for row in rows
    ]
    apart = {row[0] for row, found in zip(rows, concepts) if len(found) > 1}
    assert apart == {
        "tree",
        "barrier",
        "airplane",
        "dynamic",
    }  # VIPER does not evaluate the last two


def test_a_name_that_is_thing_here_and_stuff_there_stays_two_classes():
    first = LabelSpace([Category.named(1, "Pole", True), Category.named(2, "road", False)])
    second = LabelSpace(
        [
            Category.named(5, "pole", False),
            Category.named(1, "Road", False),
            Category.named(2, "car", True),
        ]
    )
    joint = join([first, second])
    assert [c.name for c in joint.categories] == ["road", "pole", "Pole", "car"]
    assert (find_channels(joint, first), find_channels(joint, second)) == (
        {1: 2, 2: 0},
        {1: 0, 5: 1, 2: 3},
    )


def test_rvc_draws_coco_once_and_the_others_three_times(six, tmp_path):
    settings = TINY | {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False}
    cfg = sunet.get_config("efficientps_B1_rvc", pairs(settings))
    datasets = [read_all(six["coco"])[0], read_all(write_panoptic(tmp_path))[0]]
    epoch = itertools.islice(
        train_batches(cfg, datasets, join([d.labels for d in datasets])), 50 + 3 * 3
    )
    draws = Counter(batch[0]["file_name"] for batch in epoch)
    assert [{draws[r["file_name"]] for r in dataset.records} for dataset in datasets] == [{1}, {3}]


def test_one_model_trains_on_all_six_and_reports_in_each_sets_classes(six, tmp_path, run):
    settings = TINY | {"SOLVER.IMS_PER_BATCH": 4, "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 0}
    run(
        "train",
        *six.values(),
        "--val",
        six["viper"],
        "--config",
        "efficientps_B1_rvc",
        "--steps",
        4,
        "--out",
        tmp_path,
        *flags(settings),
    )
    checkpoint = tmp_path / "model_final.pth"
    content = torch.load(checkpoint)
    assert Counter(c["isthing"] for c in content["labels"]) == {1: 109, 0: 77}
    # Four steps teach it nothing, so make it see sky, which each set numbers in its own way.
    sky = [c["name"] for c in content["labels"] if not c["isthing"]].index("sky")
    content["model"]["sem_seg_head.predictor.bias"][sky] = 1000
    torch.save(content, checkpoint)
    for name in ("kitti", "vistas", "viper", "wilddash", "cityscapes"):
        run("eval", checkpoint, six[name], "--out", tmp_path / name)
        run("predict", checkpoint, six[name], "--out", tmp_path / name)
        predicted, predictions = read_all(tmp_path / name / "panoptic.json")
        assert predicted.labels == read_all(six[name])[0].labels
        assert [segment.name.split("--")[-1].lower() for segment in predictions[0].segments] == [
            "sky"
        ]
        scores = json.loads(
            run("score", six[name], tmp_path / name / "panoptic.json", "--json").out
        )
        assert scores == json.loads((tmp_path / name / "report.json").read_text())["panoptic_seg"]
