import pickle

import pytest
from detectron2.config import CfgNode

import sunet
from sunet.config import config_for_set
from sunet.data.splits import read_options
from sunet.engine.plan import plan_run
from tests.support import TINY, write_panoptic

LIMIT = "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_resaved_configs_read_alike(tmp_path, encoding):
    text = "# Größe\nSOLVER:\n  BASE_LR: 1e-3\n  STEPS: (5, 7)\n"
    text += "OUTPUT_DIR: 出力/é\n_BASE_: sunet_R50_finetune.yaml\n"
    (tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    cfg = sunet.get_config(tmp_path / "mine.yaml")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS, cfg.OUTPUT_DIR, cfg.SUNET.SOLVER.OPTIMIZER) == (
        0.001,
        (5, 7),
        "出力/é",
        "AdamW",
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"SOLVER:\n  BASE_LRR: 1", "SOLVER.BASE_LRR is not a config key"),
        (b"SOLVER:\n  MAX_ITER: many", "takes a value like"),
        (b"SOLVER:\n\tMAX_ITER: 1", "not plain YAML"),
        (b"# Gr\xf6\xdfe\nSEED: 1", "not plain YAML"),
        (b"SEED: !!python/object/apply:os.getpid []", "not plain YAML"),
        (b"_BASE_: absent.yaml", "absent.yaml"),
        (b"", "not a config"),
    ],
)
def test_bad_configs_name_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(sunet.InputError, match=f"mine.yaml.*{cause}"):
        sunet.get_config(tmp_path / "mine.yaml")


def test_overrides_are_taken_as_people_type_them():
    typed = [
        "SOLVER.BASE_LR",
        "1",
        "TEST.AUG.FLIP",
        "false",
        "OUTPUT_DIR",
        "2024",
        "DATASETS.TEST",
        "data/val",
    ]
    cfg = sunet.get_config("sunet_R50_coco", typed)
    assert (cfg.SOLVER.BASE_LR, cfg.TEST.AUG.FLIP, cfg.OUTPUT_DIR, cfg.DATASETS.TEST) == (
        1.0,
        False,
        "2024",
        ("data/val",),
    )


def test_a_value_that_the_user_sets_holds_for_every_data_set():
    for overrides, expected in (([], [512, 2048]), ([LIMIT, 9], [9, 9])):
        cfg = sunet.get_config("efficientps_B1_rvc", overrides)
        limits = [
            config_for_set(cfg, kind).MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT
            for kind in ("coco", "viper")
        ]
        assert limits == expected


def planned(data, cfg, steps=None):
    cfg = sunet.get_config(cfg, {"DATASETS.TRAIN": data, "DATASETS.TEST": (), "MODEL.WEIGHTS": ""})
    cfg.OUTPUT_DIR = str(data.parent)
    return plan_run(cfg, steps=steps).cfg


def test_steps_rescale_the_schedule_but_not_what_the_user_set(tmp_path):
    data, mine = write_panoptic(tmp_path), tmp_path / "mine.yaml"
    mine.write_text("_BASE_: sunet_R50_coco.yaml\nSOLVER: {WARMUP_ITERS: 700}")
    for config, expected in (
        ("sunet_R50_coco", ((1000, 1333), 100)),
        (mine, ((1000, 1333), 700)),
        (sunet.get_config("sunet_R50_coco", ["SOLVER.STEPS", "5,9"]), ((5, 9), 100)),
    ):
        solver = planned(data, config, steps=1500).SOLVER
        assert (expected, 1500) == ((solver.STEPS, solver.WARMUP_ITERS), solver.MAX_ITER)


@pytest.mark.parametrize("size", [800, 448])  # The second equals the value that stands in.
@pytest.mark.parametrize("way", ["attribute", "item", "list", "file", "plain CfgNode"])
def test_what_the_user_sets_holds_however_it_is_set(tmp_path, way, size):
    cfg = sunet.get_config("sunet_R50_finetune").clone()
    if way == "attribute":
        cfg.INPUT.MIN_SIZE_TEST = size
    elif way == "item":
        cfg["INPUT"]["MIN_SIZE_TEST"] = size
    elif way == "list":
        cfg.merge_from_list(["INPUT.MIN_SIZE_TEST", size])
    elif way == "file":
        (tmp_path / "mine.yaml").write_text(f"VERSION: 2\nINPUT: {{MIN_SIZE_TEST: {size}}}")
        cfg.merge_from_file(str(tmp_path / "mine.yaml"))
    else:
        cfg = CfgNode(cfg)
        cfg.INPUT.MIN_SIZE_TEST = size
    cfg.freeze()
    resolved = planned(write_panoptic(tmp_path), pickle.loads(pickle.dumps(cfg)))
    assert size == resolved.INPUT.MIN_SIZE_TEST
    assert (3000 if way == "plain CfgNode" else 1000) == resolved.SOLVER.MAX_ITER


@pytest.mark.parametrize("typed", ["road,sky", "road, sky", "[road,sky]", "['road', 'sky']"])
def test_names_may_be_listed_with_commas(typed):
    by_flag, by_list = (
        sunet.get_config("sunet_R50_coco", ["SUNET.DATA.STUFF", typed]),
        sunet.get_config("sunet_R50_coco"),
    )
    by_list.merge_from_list(["SUNET.DATA.STUFF", typed])
    assert (
        read_options(by_flag, "train").stuff
        == read_options(by_list, "train").stuff
        == ("road", "sky")
    )


def test_a_file_may_turn_the_held_out_share_off(tmp_path):
    mine = tmp_path / "mine.yaml"
    mine.write_text("_BASE_: sunet_R50_finetune.yaml\nSUNET: {DATA: {HOLDOUT: 0}}")
    run = sunet.train(write_panoptic(tmp_path), tmp_path / "out", None, 1, mine, overrides=TINY)
    assert run.scores == {}
