"""An exported model in ONNX Runtime, giving the same evidence as the torch network."""

import base64
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes
from torch import Tensor

from sunet.checkpoint.parts import check_parts
from sunet.checkpoint.stored import Description
from sunet.config import apply_overrides, config_to_dict
from sunet.inference.backends.onnx_graph import (
    CANDIDATES,
    METADATA_KEY,
    MORE,
    checksum,
    cut,
    import_onnx_package,
    pyramid_names,
)
from sunet.modeling.build import build_fusion
from sunet.modeling.evidence import Evidence, without_things
from sunet.modeling.heads.instance import MASK_CHUNK
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.numbering import Numbering
from sunet.utils.errors import InputError

# The keys that shaped the graph, and those among them that still apply after it.
IN_THE_GRAPH = (
    *("MODEL.", "INPUT.FORMAT", "SUNET.PRECISION", "SUNET.COMPILE", "SUNET.MERGED_THINGS"),
    *("SUNET.BACKBONE.", "SUNET.BLOCK.", "SUNET.EFFICIENTNET.", "SUNET.NECK.", "SUNET.TOWER."),
)
AFTER_THE_GRAPH = (
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.PANOPTIC_FPN.COMBINE."),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "MODEL.ROI_HEADS.NMS_THRESH_TEST"),
)


class OnnxNetwork:
    """Runs the graph in two parts, before and after its own choice of detections.

    So thresholds, a data set's classes and test-time augmentation work as with any checkpoint.

    Attributes:
        description: as stored in the file, with the overrides in its config.
        digest: a hash of the weights.
    """

    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        onnx, stored = import_onnx_package("onnx"), path.read_bytes()
        try:
            model = onnx.load_from_string(stored)
            content = json.loads({p.key: p.value for p in model.metadata_props}[METADATA_KEY])
        except Exception:  # protobuf has its own error for a damaged file
            raise InputError(f"{path}: damaged, or not written by `sunet export`") from None
        self.digest = checksum(model)
        if content.get("checksum", self.digest) != self.digest:
            raise InputError(f"{path}: damaged, or changed since its export. Export it again")
        self.description = Description.from_json(str(path), content)
        cfg, labels, parts = self.description.cfg, self.description.labels, self.description.parts
        _override(cfg, overrides, path)
        # All other parts are in the graph.
        check_parts(str(path), cfg, {n: parts[n] for n in parts if n == cfg.SUNET.FUSION.NAME})
        self.precision: str = content.get("precision", "fp32")
        self.parameter_count: int = content["parameters"]
        self.numbering = Numbering.of(labels, cfg.SUNET.MERGED_THINGS)
        self.fusion = build_fusion(cfg).eval()
        if learned := content.get("fusion"):
            self.fusion.load_state_dict(safetensors.torch.load(base64.b64decode(learned)))
        self._stride: int = content["semantic_stride"]

        session = partial(_session, device=cfg.MODEL.DEVICE, chosen="MODEL.DEVICE" in overrides)
        outputs, self._pyramid = ["semantic_logits"], pyramid_names(cfg)
        if labels.things:
            outputs += [*CANDIDATES, *self._pyramid]
            self._mask_head = session(
                cut(model, ["boxes", "classes", *self._pyramid], ["mask_logits"])
            )
        self._can_grow = any(tensor.name == MORE for tensor in model.graph.initializer)
        self._trunk = session(cut(model, ["image", *[MORE] * self._can_grow], outputs))
        provider = self._trunk.get_providers()[0].removesuffix("ExecutionProvider")
        self.device = f"ONNX Runtime ({provider})"

    def observe(self, images: list[Tensor], more: bool = False) -> list[Evidence]:
        """As `PanopticRCNN.observe`, but one image after another."""
        switch = {MORE: np.array(more)} if self._can_grow else {}
        found = []
        for image in images:
            logits, *rest = self._trunk.run(None, {"image": image.contiguous().numpy(), **switch})
            size = image.shape[1], image.shape[2]
            semantic = SemanticLogits(torch.from_numpy(logits), self._stride, size, self.numbering)
            if not rest:
                found.append(without_things(semantic))
                continue
            boxes, class_logits = map(torch.from_numpy, rest[:2])
            masks = partial(self._mask_logits, dict(zip(self._pyramid, rest[2:])))
            found.append(Evidence(semantic, boxes, class_logits, masks))
        return found

    def _mask_logits(self, pyramid: dict[str, np.ndarray], boxes: Boxes, classes: Tensor) -> Tensor:
        logits = []
        for some, own in zip(boxes.tensor.split(MASK_CHUNK), classes.split(MASK_CHUNK)):
            inputs = {"boxes": some.contiguous().numpy(), "classes": own.contiguous().numpy()}
            logits.append(torch.from_numpy(self._mask_head.run(None, inputs | pyramid)[0]))
        return torch.cat(logits)


def _override(cfg: CfgNode, overrides: dict[str, Any], path: Path) -> None:
    """Apply the user's values, and refuse those that the graph would ignore."""
    stored = config_to_dict(cfg)
    apply_overrides(cfg, overrides)
    for key, value in config_to_dict(cfg).items():
        fixed = key.startswith(IN_THE_GRAPH) and not key.startswith(AFTER_THE_GRAPH)
        if fixed and key in overrides and value != stored.get(key):
            raise InputError(f"{path}: {key} is fixed in the graph. Set it when you export")


def _session(model: Any, device: str, chosen: bool) -> Any:
    """`chosen` says that the user named the device, so that the CPU may not stand in for it."""
    runtime = import_onnx_package("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Torch runs next.
    options.log_severity_level = 3
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
        index = torch.device(device).index
        own = torch.cuda.current_device() if index is None and torch.cuda.is_available() else index
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": own or 0}))
    elif device != "cpu" and chosen:
        raise InputError(
            f"MODEL.DEVICE is {device!r}, but this ONNX Runtime has only the CPU. "
            "Install onnxruntime-gpu in its place"
        )
    return runtime.InferenceSession(model.SerializeToString(), options, providers)
