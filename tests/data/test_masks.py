"""Instance masks, class masks and Pascal VOC."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from sunet.data.catalog import open_dataset, open_datasets
from sunet.data.records import ReadOptions
from sunet.data.survey import check_dataset
from sunet.structures.segments import BACKGROUND, VOID
from sunet.utils.errors import InputError
from tests.data.layouts import areas, put
from tests.support import read_all, save_picture, write_panoptic

COLORS = np.array([(10, 20, 200), (0, 200, 0), (155, 155, 155), (1, 2, 3)], dtype=np.uint8)
VOC_COLORS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (64, 0, 128)], dtype=np.uint8)
LABEL_MAP = "# label:color_rgb\nwater:10,20,200::\nopen land:0,200,0::\nunlabeled:155,155,155::\n"


def bands(*values, dtype=np.uint8):
    """A mask of four horizontal bands, of 20, 16, 8 and 4 rows."""
    return np.repeat(values, [20, 16, 8, 4])[:, None].repeat(64, 1).astype(dtype)


def with_palette(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def write_masks(folder, mask, label_map=None):
    save_picture(folder / "images" / "a.jpg")
    put(folder / "masks" / "a.png", mask)
    if label_map:
        put(folder / "labelmap.txt", label_map)
    return folder


def test_masks_of_either_kind_ask_for_the_format(tmp_path):
    (problem,) = open_dataset(write_masks(tmp_path, bands(0, 1, 2, 3))).problems
    assert "--format instance_masks" in problem.fix and "--format class_masks" in problem.fix


@pytest.mark.parametrize(
    ("picture", "mask"), [("images/a.png", "masks/a.tif"), ("a_img.png", "a_masks.tif")]
)
def test_each_value_of_an_instance_mask_is_one_object(tmp_path, picture, mask):
    save_picture(tmp_path / picture)
    (tmp_path / mask).parent.mkdir(exist_ok=True)
    tifffile.imwrite(tmp_path / mask, bands(2**31, 255, 0, 2**31, dtype=np.uint32))
    dataset, (truth,) = read_all(tmp_path, format="instance_masks")
    assert areas(truth) == [("object", 16 * 64), ("object", 24 * 64)]
    assert (truth.ids[36:44] == BACKGROUND).all()
    assert [record["file_name"] for record in dataset.records] == [str(tmp_path / picture)]
    assert areas(read_all(tmp_path, known=dataset.labels)[1][0]) == areas(truth)


def test_black_and_white_masks(tmp_path):
    write_masks(tmp_path, bands(255, 0, 255, 0))
    (objects,), (classes,) = (
        read_all(tmp_path, format=f)[1] for f in ("instance_masks", "class_masks")
    )
    assert areas(objects) == [("object", 8 * 64), ("object", 20 * 64)]
    assert areas(classes) == [("class 255", 28 * 64)] and classes.ids[20, 0] == BACKGROUND
    put(tmp_path / "labelmap.txt", "background\ncrack\n")
    assert areas(read_all(tmp_path)[1][0]) == [("crack", 28 * 64)]


@pytest.mark.parametrize(
    ("mask", "label_map"),
    [
        (COLORS[bands(0, 1, 2, 3)], LABEL_MAP),
        (
            with_palette(bands(3, 2, 1, 0), COLORS[::-1]),
            "\ufeff" + LABEL_MAP.replace("\n", "\r\n\r\n"),
        ),
        (bands(0, 1, 2, 9), LABEL_MAP),
        (VOC_COLORS[bands(0, 1, 2, 3)], "water:::\nopen land:::\nvoid:::"),
        (np.dstack([bands(0, 1, 2, 9)] * 3), "water\nopen land\nvoid"),
        (with_palette(bands(0, 1, 2, 3), 255 - COLORS), "water\nopen land\nignore"),
        (bands(7, 300, 255, 9, dtype=np.uint16), "300: open land\n7: water"),
    ],
)
def test_class_masks_by_colour_palette_or_index(tmp_path, mask, label_map):
    dataset, (truth,) = read_all(write_masks(tmp_path, mask, label_map))
    assert areas(truth) == [("open land", 16 * 64), ("water", 20 * 64)]
    assert not dataset.labels.things and (truth.ids[36:] == VOID).all()
    survey = check_dataset(str(tmp_path), ReadOptions())
    assert not survey.problems and survey.splits["all"].notes[0].endswith("void: 256")


def test_class_masks_without_names(tmp_path):
    write_masks(tmp_path, bands(0, 4, 255, 7))
    assert [name for name, _ in areas(read_all(tmp_path, format="class_masks")[1][0])] == [
        "class 0",
        "class 4",
        "class 7",
    ]
    write_masks(tmp_path, COLORS[bands(0, 1, 1, 1)])
    assert areas(read_all(tmp_path, format="class_masks")[1][0]) == [
        ("class 00c800", 28 * 64),
        ("class 0a14c8", 20 * 64),
    ]


@pytest.mark.parametrize(
    ("label_map", "cause"),
    [
        ("Classes of May\n" + LABEL_MAP, "line 1"),
        (LABEL_MAP + "road:0,200,0::", "one colour"),
        (LABEL_MAP.replace("0,200,0", "0;200;0"), "line 3"),
        (LABEL_MAP.replace("land:0,", "land,"), "line 3"),
        ("# nothing", "no classes"),
    ],
)
def test_a_doubtful_label_map_is_refused(tmp_path, label_map, cause):
    with pytest.raises(InputError, match=f"labelmap.txt: .*{cause}"):
        open_dataset(write_masks(tmp_path, bands(0, 1, 2, 2), label_map))


def test_masks_that_do_not_fit_the_label_map_are_not_quietly_void(tmp_path):
    write_masks(tmp_path, COLORS[bands(0, 1, 2, 3)][:, :, ::-1].copy() + 1, LABEL_MAP)
    (problem,) = check_dataset(str(tmp_path), ReadOptions()).problems
    assert problem.file.endswith("a.png") and "(201, 21, 11)" in problem.cause


def test_voc_objects_classes_and_split_lists(tmp_path):
    palette = [(0, 0, 0), (128, 0, 0), (0, 128, 0)] + [(9, 9, 9)] * 253
    for name in "abc":
        save_picture(tmp_path / "JPEGImages" / f"{name}.jpg")
        put(
            tmp_path / "SegmentationClass" / f"{name}.png",
            with_palette(bands(1, 1, 0, 255), palette),
        )
    put(tmp_path / "class_names.txt", "_background_\ncrate\n")
    dataset, truths = read_all(tmp_path)
    assert areas(truths[0]) == [("crate", 36 * 64)] and not dataset.labels.things

    for name in "abc":
        put(
            tmp_path / "SegmentationObject" / f"{name}.png",
            with_palette(bands(1, 2, 0, 255), palette),
        )
    put(tmp_path / "ImageSets" / "Segmentation" / "train.txt", "a\nc\n")
    put(tmp_path / "ImageSets" / "Segmentation" / "val.txt", "b\n")
    dataset, (truth,) = read_all(tmp_path, split="val")
    assert areas(truth) == [("crate", 16 * 64), ("crate", 20 * 64)] and dataset.has_validation
    assert (truth.ids[36, 0], truth.ids[44, 0]) == (BACKGROUND, VOID)
    assert [record["name"] for record in read_all(tmp_path, split="train")[0].records] == ["a", "c"]


def test_the_format_applies_to_those_of_several_sets_that_have_it(tmp_path):
    names = [
        str(write_masks(tmp_path / "a", bands(0, 1, 2, 3))),
        str(write_panoptic(tmp_path / "b")),
    ]
    options = ReadOptions(format="instance_masks")
    assert [d.layout for d in open_datasets(names, options)] == ["instance_masks", "coco_panoptic"]
    with pytest.raises(InputError, match="not a data set"):
        open_datasets(names[1:], options)


def test_real_nuclei_and_aerial_masks_agree_with_a_plain_count(real):
    dataset, truths = read_all(real / "nuclei", format="instance_masks")
    for record, truth in zip(dataset.records[:10], truths):
        counts = np.unique(Image.open(record["pan_seg_file_name"]), return_counts=True)[1][1:]
        assert [segment.area for segment in truth.segments] == counts.tolist()
    dataset, truths = read_all(real / "aerial")
    for record, truth in zip(dataset.records, truths, strict=True):
        rgb = np.asarray(Image.open(record["pan_seg_file_name"]).convert("RGB"))
        assert dict(areas(truth))["land"] == (rgb == (132, 41, 246)).all(axis=2).sum()


def test_a_split_with_few_values_is_read_as_the_training_split_is(tmp_path):
    write_masks(tmp_path / "train", bands(0, 1, 2, 255))
    write_masks(tmp_path / "val", bands(0, 0, 255, 255))
    (truth,) = read_all(tmp_path, format="class_masks")[1]
    assert areas(truth) == [("class 0", 36 * 64)] and truth.ids[-1, 0] == VOID
