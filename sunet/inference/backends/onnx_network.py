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
    open_session,
    other_inputs,
)
from sunet.modeling.build import build_fusion
from sunet.modeling.evidence import Evidence, without_things
from sunet.modeling.heads.instance import MASK_CHUNK
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.numbering import Numbering
from sunet.utils.errors import InputError

DETECTIONS = ("boxes", "classes")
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

        self._can_grow = any(tensor.name == MORE for tensor in model.graph.initializer)
        device, outputs = cfg.MODEL.DEVICE, ["semantic_logits"]
        if labels.things:
            self._features = other_inputs(model.graph, DETECTIONS, "mask_logits")
            outputs += [*CANDIDATES, *self._features]
        self._trunk = open_session(cut(model, ["image", *[MORE] * self._can_grow], outputs), device)
        if labels.things:
            features = [_described(onnx, output) for output in self._trunk.get_outputs()[3:]]
            head = cut(model, [*DETECTIONS, *self._features], ["mask_logits"], features)
            self._mask_head = open_session(head, device)
        provider = self._trunk.get_providers()[0].removesuffix("ExecutionProvider")
        self.device = f"ONNX Runtime ({provider})"
        if provider == "CPU" and overrides.get("MODEL.DEVICE", "cpu") != "cpu":
            raise InputError(
                f"MODEL.DEVICE is {device!r}, which this ONNX Runtime cannot use. For CUDA, "
                "install onnxruntime-gpu in its place"
            )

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
            masks = partial(self._mask_logits, dict(zip(self._features, rest[2:])))
            found.append(Evidence(semantic, boxes, class_logits, masks))
        return found

    def _mask_logits(
        self, features: dict[str, np.ndarray], boxes: Boxes, classes: Tensor
    ) -> Tensor:
        logits = []
        for some, own in zip(boxes.tensor.split(MASK_CHUNK), classes.split(MASK_CHUNK)):
            inputs = {"boxes": some.contiguous().numpy(), "classes": own.contiguous().numpy()}
            logits.append(torch.from_numpy(self._mask_head.run(None, inputs | features)[0]))
        return torch.cat(logits)


def _described(onnx: Any, output: Any) -> Any:
    """A session's output as a graph's input. Its type is a text such as "tensor(float)"."""
    kind = onnx.TensorProto.DataType.Value(output.type.removeprefix("tensor(")[:-1].upper())
    return onnx.helper.make_tensor_value_info(output.name, kind, None)


def _override(cfg: CfgNode, overrides: dict[str, Any], path: Path) -> None:
    """Apply the user's values, and refuse those that the graph would ignore."""
    stored = config_to_dict(cfg)
    apply_overrides(cfg, overrides)
    for key, value in config_to_dict(cfg).items():
        fixed = key.startswith(IN_THE_GRAPH) and not key.startswith(AFTER_THE_GRAPH)
        if fixed and key in overrides and value != stored.get(key):
            raise InputError(f"{path}: {key} is fixed in the graph. Set it when you export")
