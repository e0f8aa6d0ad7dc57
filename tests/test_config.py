import pytest

import sunet
from sunet.config import config_for_set
from sunet.engine.solver import rescale_schedule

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


def test_steps_rescale_the_schedule_but_not_what_the_user_set():
    for user_keys, expected in (
        ([], ((1000, 1333), 100)),
        (["SOLVER.STEPS", "SOLVER.WARMUP_ITERS"], ((480000, 640000), 1500)),
    ):
        cfg = sunet.get_config("sunet_R50_coco")
        rescale_schedule(cfg, 1500, user_keys)
        assert (
            expected == (cfg.SOLVER.STEPS, cfg.SOLVER.WARMUP_ITERS) and cfg.SOLVER.MAX_ITER == 1500
        )
