"""The commands and snippets of the docs run, at a tiny size."""

import re
import shlex

import pytest
from detectron2.config import CfgNode

import sunet
from sunet.cli import train_net
from sunet.config import config_to_dict
from tests.support import ROOT, TINY, flags, pairs, write_panoptic

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Set-up is what CI itself runs; the demo and several processes have tests of their own.
TESTED_ELSEWHERE = re.compile(
    r"^(make|pip|conda|export|torchrun|python -m)|--num-gpus|sunet demo| coco "
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if not TESTED_ELSEWHERE.search(line)]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) or blocks(p, "python")], ids=lambda p: p.stem
)
def test_commands_and_snippets(page, checkpoint, scenes, scene, tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "output").mkdir()
    names = {
        "CHECKPOINT": checkpoint,
        "PHOTO": scene,
        "PHOTOS": scene.parent,
        "PREDICTION": "p/panoptic.json",
    }
    names |= {"DATA": scenes, "VAL_DATA": scenes, "OTHER_DATA": write_panoptic(tmp_path / "other")}
    run("predict", checkpoint, scenes, "--out", "p")
    for line in commands(page):
        program, *words = (names.get(word, word) for word in shlex.split(line, comments=True))
        if program == "python":
            data = {"DATASETS.TRAIN": scenes, "DATASETS.TEST": scenes, "SOLVER.MAX_ITER": 1}
            result = run(*words[1:], *pairs(TINY | data), entry=train_net)
        else:
            tiny = [] if "--from" in words else flags(TINY)
            result = run(*words, *(["--steps", 1, *tiny] if words[0] == "train" else []))
        assert result.out
    for snippet in blocks(page, "python"):
        exec(snippet, dict(names))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_config_key_is_documented():
    cfg, page = CfgNode(), (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    sunet.add_sunet_config(cfg)
    assert [key for key in config_to_dict(cfg.SUNET) if f"`{key}`" not in page] == []
