"""`coco` and other models from a server, which is on loopback here."""

import functools
import http.server
import json
import threading
from importlib.resources import files

import detectron2
import huggingface_hub
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from detectron2.utils.file_io import Detectron2Handler
from PIL import Image

import sunet
from sunet.checkpoint.conventions import CAFFE, TORCHVISION, Convention
from sunet.checkpoint.sources import locate
from sunet.checkpoint.weights import read_weights
from tests.checkpoint.stand_ins import save_as_in_the_zoo
from tests.support import flags, load_ids, write_panoptic

ZOO_FILE = "COCO-PanopticSegmentation/panoptic_fpn_R_50_3x/139514569/model_final_c10459.pkl"
SMALL = {
    "INPUT.MIN_SIZE_TEST": 192,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 40,
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 64,
    "MODEL.DEVICE": "cpu",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves its `folder` at its `url`, in place of the model zoo too, and lists its `requests`."""
    folder, requests = tmp_path_factory.mktemp("served"), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

        def send_header(self, name, value):
            is_cut = name == "Content-Length" and "cut" in self.path
            super().send_header(name, int(value) + 9 if is_cut else value)

    handler = functools.partial(Handler, directory=folder)
    with (
        http.server.HTTPServer(("127.0.0.1", 0), handler) as own,
        pytest.MonkeyPatch.context() as patch,
    ):
        own.folder, own.requests, own.url = folder, requests, f"http://127.0.0.1:{own.server_port}/"
        patch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", own.url)
        patch.setenv("FVCORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture(scope="module")
def zoo(server):
    """The zoo's config, for a model with real ImageNet weights that take BGR pixels unscaled, keep
    their norms' running means as the zoo's do, and have random but confident heads."""
    cfg, configs = get_cfg(), files(detectron2) / "model_zoo" / "configs"
    cfg.merge_from_file(str(configs / "COCO-PanopticSegmentation" / "panoptic_fpn_R_50_3x.yaml"))
    cfg.merge_from_list([item for pair in SMALL.items() for item in pair])
    torch.manual_seed(0)
    model, tensors = build_model(cfg), dict(read_weights("timm/resnet50.tv_in1k").tensors)
    stem, deviation = "backbone.bottom_up.stem.conv1.", np.mean(TORCHVISION.std)
    tensors[f"{stem}weight"] = tensors[f"{stem}weight"].flip(1)
    tensors[f"{stem}norm.running_mean"] = tensors[f"{stem}norm.running_mean"] * deviation
    tensors[f"{stem}norm.running_var"] = tensors[f"{stem}norm.running_var"] * deviation**2
    model.load_state_dict(tensors, strict=False)
    torch.nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight, std=0.6)
    torch.nn.init.normal_(model.roi_heads.mask_head.predictor.weight, std=0.2)
    (server.folder / ZOO_FILE).parent.mkdir(parents=True)
    cfg.MODEL.WEIGHTS = str(save_as_in_the_zoo(model, server.folder / ZOO_FILE))
    return cfg


def test_the_zoos_convention_is_told_from_torchvisions(zoo):
    assert Convention.guess(read_weights(zoo.MODEL.WEIGHTS).tensors) == CAFFE
    assert Convention.guess(read_weights("timm/resnet50.tv_in1k").tensors) == TORCHVISION


def test_coco_gives_the_stock_predictors_segments(zoo, server, scene, tmp_path, run):
    picture = np.asarray(Image.open(scene))
    ids, segments = DefaultPredictor(zoo)(picture[..., ::-1])["panoptic_seg"]
    assert {segment["isthing"] for segment in segments} == {True, False}

    settings = flags(SMALL | {"SUNET.PRECISION": "fp32", "SUNET.MORE_OBJECTS": "never"})
    run("predict", "coco", scene, "--out", tmp_path, *settings)
    (ours,) = json.loads((tmp_path / "panoptic.json").read_text())["annotations"]
    coco = MetadataCatalog.get("coco_2017_val_panoptic_separated")
    tables = {
        True: coco.thing_dataset_id_to_contiguous_id,
        False: coco.stuff_dataset_id_to_contiguous_id,
    }
    assert len(ours["segments_info"]) == len(segments)
    for own, stock in zip(ours["segments_info"], segments):
        assert tables[stock["isthing"]][own["category_id"]] == stock["category_id"]
    assert (load_ids(tmp_path / "panoptic" / scene.name) != ids.numpy()).mean() < 1e-3
    locate("coco")
    assert server.requests.count(f"/{ZOO_FILE}") == 1


def test_training_from_coco_keeps_the_rows_of_cocos_classes(zoo, tmp_path):
    settings = {"SOLVER.BASE_LR": 0, "SOLVER.IMS_PER_BATCH": 1, "SUNET.DATA.HOLDOUT": 0}
    settings |= {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8}
    run = sunet.train(
        write_panoptic(tmp_path), tmp_path / "out", steps=1, start="coco", overrides=settings
    )
    before, after = read_weights("coco").tensors, read_weights(run.checkpoint)
    assert after.convention == CAFFE
    coco = MetadataCatalog.get("coco_2017_val_panoptic_separated")
    car = coco.thing_classes.index("car")
    stuff = [coco.stuff_classes.index(name) for name in ("things", "road", "sky")]
    for layer, rows in {
        "roi_heads.box_predictor.cls_score": [car, 80],
        "roi_heads.box_predictor.bbox_pred": list(range(4 * car, 4 * car + 4)),
        "roi_heads.mask_head.predictor": [car],
        "sem_seg_head.predictor": stuff,
    }.items():
        assert torch.equal(after.tensors[f"{layer}.weight"], before[f"{layer}.weight"][rows])


def test_each_url_has_its_own_file(server, capfd):
    for number in (1, 2):
        (server.folder / str(number)).mkdir()
        torch.save({"w": torch.tensor(number)}, server.folder / str(number) / "model.pth")
    assert [read_weights(f"{server.url}{n}/model.pth").tensors["w"] for n in (1, 2)] == [1, 2]
    assert "Traceback" not in capfd.readouterr().err


def test_a_bad_download_is_named_and_not_kept(server):
    for name in ("cut.pth", "page.pth"):
        (server.folder / name).write_text("<html>Sign in</html>")
    for name, cause in {
        "absent": "not found",
        "cut": "9 bytes to go",
        "page": "not a weights",
    }.items():
        with pytest.raises(sunet.InputError, match=f"{name}.pth: .*{cause}"):
            read_weights(f"{server.url}{name}.pth")
    torch.save({"w": torch.tensor(3)}, server.folder / "page.pth")
    assert read_weights(f"{server.url}page.pth").tensors["w"] == 3


def test_a_timeout_of_decades_does_not_stop_a_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    locate("hf://timm/resnet50.tv_in1k/config.json")
    huggingface_hub.close_session()  # Only a new connection overflows.
    assert b"resnet50" in locate("hf://timm/resnet50.tv_in1k/config.json").read_bytes()


def test_hugging_face_names():
    file = locate("hf://timm/resnet50.tv_in1k/model.safetensors")
    assert file == read_weights("timm/resnet50.tv_in1k").path
    for name, cause in {"timm/a--b": "not a name on Hugging Face", "hf://a": "OWNER/REPO"}.items():
        with pytest.raises(sunet.InputError, match=cause):
            read_weights(name)
