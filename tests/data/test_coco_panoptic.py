"""COCO panoptic files as people have them, and as they get them wrong."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sunet.data.catalog import open_dataset
from sunet.structures.segments import MAX_SEGMENTS
from tests.data.conversions import DATUMARO_HEADER
from tests.support import (
    TINY,
    described,
    flags,
    read_all,
    save_ids,
    save_picture,
    street_ids,
    write_panoptic,
)

STREET = [
    ("car", True, False, 300, (5, 15, 25, 30)),
    ("car", True, False, 375, (35, 25, 60, 40)),
    ("road", False, False, 1193, (0, 20, 64, 48)),
    ("sky", False, False, 1180, (0, 0, 64, 20)),
]


def segments(content):
    return [s for annotation in content["annotations"] for s in annotation["segments_info"]]


def ids_from_zero(content):
    for entry, key in [(c, "id") for c in content["categories"]] + [
        (s, "category_id") for s in segments(content)
    ]:
        entry[key] = {3: 0, 7: 900, 9: 40}[entry[key]]


def string_image_ids(content):
    for image, annotation in zip(content["images"], content["annotations"]):
        image["id"] = annotation["image_id"] = f"frame.{image['id']}"


HARMLESS = {
    "tidy": lambda c: None,
    "category ids from 0": ids_from_zero,
    "string image ids": string_image_ids,
    "any order": lambda c: [c[key].reverse() for key in c],
    "no sizes": lambda c: [(image.pop("height"), image.pop("width")) for image in c["images"]],
    "numbers as text, null or floats": lambda c: (
        [x.update(id=str(x["id"]), isthing=str(x["isthing"])) for x in c["categories"]],
        [image.update(height="48", width=None) for image in c["images"]],
        [s.update(id=float(s["id"]), category_id=str(s["category_id"])) for s in segments(c)],
    ),
    "every segment a crowd": lambda c: [s.update(iscrowd=1) for s in segments(c)],
    "wrong optional fields": lambda c: [
        s.update(area=1, bbox=[0, 0, 1, 1], iscrowd=None) for s in segments(c)
    ],
    "boolean isthing, hex colour": lambda c: [
        x.update(isthing=bool(x["isthing"]), color="#10a0ff") for x in c["categories"]
    ],
}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_harmless_differences_read_alike(tmp_path, run, edit):
    path = write_panoptic(tmp_path, edit=edit)
    assert [described(truth) for truth in read_all(path)[1]] == [STREET] * 3
    assert "No problems found" in run("check", path).out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_resaved_json_reads_alike(tmp_path, encoding):
    path = write_panoptic(tmp_path, edit=lambda c: c["categories"][0].update(name="Lkw ü 車"))
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert [c.name for c in read_all(path)[0].labels.things] == ["Lkw ü 車"]


def test_json_in_a_legacy_encoding_is_named(tmp_path, attempt):
    path = write_panoptic(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"car", "Fußweg".encode("cp1252")))
    assert f"{path}: not UTF-8" in attempt("check", path).error


def test_awkward_paths_and_palette_pngs(tmp_path, run):
    name, root = "día 1/a.b c", tmp_path / "my data.v2"

    def rename(content):
        content["images"][0]["file_name"] = f"{name}.JPG".replace("/", "\\")
        content["annotations"][0]["file_name"] = f"{name}.png"

    path = write_panoptic(root, edit=rename)
    save_picture(root / "set" / f"{name}.JPG")
    png = path.with_suffix("") / f"{name}.png"
    save_ids(png, street_ids())
    rgb = np.asarray(Image.open(png))
    colors, indices = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True)
    paletted = Image.fromarray(indices.reshape(rgb.shape[:2]).astype(np.uint8))
    paletted.putpalette(colors.tobytes())
    paletted.save(png)
    dataset, truths = read_all(root)
    assert dataset.records[0]["name"] == name and described(truths[0]) == STREET
    run("check", root)


def test_images_elsewhere(tmp_path, run, attempt):
    path = write_panoptic(tmp_path / "labels")
    shutil.move(tmp_path / "labels" / "set", tmp_path / "photos")
    assert "--images" in attempt("train", path, "--out", tmp_path / "out").error
    run("check", path, "--images", tmp_path / "photos")


@pytest.mark.parametrize("flag", [None, 0])
def test_stuff_must_be_named_where_the_file_does_not_say(tmp_path, attempt, flag):
    def unmark(content):
        content["categories"] = [
            {"id": c["id"], "name": c["name"], "isthing": flag} for c in content["categories"]
        ]

    path = write_panoptic(tmp_path, edit=unmark)
    error = attempt("train", path, "--out", tmp_path / "out").error
    assert str(path) in error and "isthing" in error and "--stuff" in error
    assert described(read_all(path, stuff=("road", "sky"))[1][0]) == STREET
    assert "skye" in attempt("train", path, "--stuff", "road,skye", "--out", tmp_path / "out").error


def break_set(folder):
    """One fault in each of the first six images, and two in the seventh."""

    def edit(content):
        listed = [annotation["segments_info"] for annotation in content["annotations"]]
        listed[0].append({"id": 0, "category_id": 7})
        listed[1].pop()
        listed[2].append({"id": 77, "category_id": 3})
        listed[6][0]["category_id"] = 500

    path = write_panoptic(folder, count=8, edit=edit)
    save_picture(folder / "set" / "3.jpg", 40, 64)
    (folder / "set" / "4.jpg").write_bytes((folder / "set" / "4.jpg").read_bytes()[:900])
    (path.with_suffix("") / "5.png").unlink()
    (folder / "set" / "6.jpg").unlink()
    return path


def test_check_finds_every_problem_at_once(tmp_path, attempt):
    result = attempt("check", break_set(tmp_path / "data"), "--out", tmp_path / "drawn")
    assert "8 problems" in result.error
    for file, cause in [
        ("0.png", "id 0"),
        ("1.png", "70000 is in the PNG but not in the JSON"),
        ("2.png", "77 is in the JSON's segments_info but not in the PNG"),
        ("3.png", "64×40"),
        ("4.jpg", "truncated"),
        ("5.png", "no such file"),
        ("6.jpg", "no such file"),
        ("6.png", "category_id 500"),
    ]:
        assert any(f"{file}: " in line and cause in line for line in result.out.splitlines())
    assert [file.name for file in (tmp_path / "drawn").iterdir()] == ["7_labels.jpg"]


def test_check_shows_counts_and_sizes(tmp_path, run):
    row = next(
        line
        for line in run("check", write_panoptic(tmp_path)).out.splitlines()
        if line.startswith("car")
    )
    assert row.split() == ["car", "thing", "3", "6", "0", "22.0%", "300", "338", "375"]


def test_a_broken_validation_set_stops_training_before_it_starts(tmp_path, attempt):
    good, bad = write_panoptic(tmp_path / "good"), write_panoptic(tmp_path / "bad")
    save_ids(bad.with_suffix("") / "2.png", street_ids() + 1)
    error = attempt("train", good, "--val", bad, "--out", tmp_path / "out", *flags(TINY)).error
    assert "2.png" in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"images": [], "annotations": [{"bbox": [0, 0, 1, 1]}]}', "no segments"),
        ('[{"image_id": 1}]', "bare list"),
        ('{"images": [', "not valid JSON"),
        ("", "not valid JSON"),
        (
            '{"images": [{"id": 1}], "categories": [{"id": 1, "isthing": 1}]}',
            "missing required field `file_name`",
        ),
        (
            '{"images": [{"id": 1, "file_name": "a"}], "categories": [{"id": 1, "isthing": 1}]}',
            "no labels",
        ),
    ],
)
def test_other_json_is_named_for_what_it_is(tmp_path, attempt, content, cause):
    (tmp_path / "x.json").write_text(content)
    error = attempt("train", tmp_path / "x.json", "--out", tmp_path / "out").error
    assert "x.json" in error and cause in error


def test_limits_are_refused_without_decoding(tmp_path, attempt):
    def crowd(content):
        content["annotations"][0]["segments_info"] = [
            {"id": n + 1, "category_id": 3} for n in range(MAX_SEGMENTS + 1)
        ]

    path = write_panoptic(tmp_path, edit=crowd)
    Image.new("1", (13_000, 13_000)).save(path.with_suffix("") / "1.png")
    report = attempt("check", path).out
    assert "over the limit of 10,000" in report and "over the limit of 160 megapixels" in report


def test_real_coco_agrees_with_its_own_areas_and_boxes(real):
    path = real / "coco" / "annotations" / "panoptic_val2017.json"
    listed = {
        a["image_id"]: a["segments_info"] for a in json.loads(path.read_text())["annotations"]
    }
    dataset, truths = read_all(real / "coco")
    assert (len(dataset.labels.things), len(dataset.labels.stuff), len(truths), dataset.kind) == (
        80,
        53,
        50,
        "coco",
    )
    for record, truth in zip(dataset.records, truths):
        for segment, entry in zip(truth.segments, listed[record["image_id"]], strict=True):
            x, y, width, height = entry["bbox"]
            assert (segment.area, segment.box) == (entry["area"], (x, y, x + width, y + height))
            assert np.count_nonzero(truth.ids == segment.id) == segment.area


def test_a_folders_own_broken_validation_split_is_not_passed_over(tmp_path, attempt):
    path = write_panoptic(tmp_path)
    path.with_name("panoptic_val.json").write_text(path.read_text()[:50])
    path.rename(path.with_name("panoptic_train.json"))
    path.with_suffix("").rename(path.with_name("panoptic_train"))
    (tmp_path / "set").rename(tmp_path / "train")
    for command in ("train", "check"):
        assert "panoptic_val.json" in attempt(command, tmp_path, "--out", tmp_path / "out").error


def test_a_null_where_a_number_is_needed_is_located(tmp_path, attempt):
    path = write_panoptic(tmp_path, edit=lambda c: segments(c)[5].update(category_id=None))
    error = attempt("check", path).error
    assert str(path) in error and "null" in error and "[1].segments_info[1].category_id" in error


def test_a_set_in_which_no_image_has_a_segment_is_refused(tmp_path, attempt):
    path = write_panoptic(
        tmp_path, edit=lambda c: [a["segments_info"].clear() for a in c["annotations"]]
    )
    assert "no image has a segment" in attempt("train", path, "--out", tmp_path / "out").error


def test_a_list_of_pictures_is_seen_to_have_no_labels(tmp_path):
    def as_image_info(content):
        del content["annotations"], content["categories"][1:], content["categories"][0]["isthing"]

    assert read_all(write_panoptic(tmp_path))[0].has_labels
    assert not read_all(write_panoptic(tmp_path, edit=as_image_info))[0].has_labels


@pytest.mark.parametrize(("header", "problems"), [({}, 0), (DATUMARO_HEADER, 1)])
def test_stuff_alone_is_believed_unless_cvat_wrote_the_file(tmp_path, header, problems):
    def all_stuff(content):
        content["categories"].append({"id": 4, "name": "mud"})
        content.update(header, categories=[c | {"isthing": 0} for c in content["categories"]])
        for annotation in content["annotations"]:
            annotation["segments_info"][-1]["category_id"] = 4

    dataset = open_dataset(write_panoptic(tmp_path, edit=all_stuff))
    assert ["--stuff" in problem.fix for problem in dataset.problems] == [True] * problems
