"""An exported model in ONNX Runtime, giving the same evidence as the torch network."""

import copy
import importlib
import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes
from torch import Tensor

from sunet.checkpoint.weights import read_description
from sunet.config import apply_overrides
from sunet.modeling.evidence import Evidence
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.utils.errors import InputError

METADATA_KEY = "sunet"
IN_THE_GRAPH = (
    "MODEL.RPN.",
    "MODEL.PIXEL_",
    "MODEL.ANCHOR_",
    "MODEL.ROI_BOX_",
    "MODEL.ROI_MASK_",
    "SUNET.COMPILE",
)


def import_onnx_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            "ONNX needs two more packages: pip install onnx 'onnxruntime>=1.25'"
        ) from None


def pyramid_names(cfg: CfgNode) -> list[str]:
    return [f"pyramid_{name}" for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]


class OnnxNetwork:
    """Runs the graph in two parts, before and after its own choice of detections.

    So thresholds, class views, test-time augmentation and fusion are those of any checkpoint.

    Attributes:
        cfg, labels: as stored in the file.
    """

    precision = "fp32"

    def __init__(self, path: str | PathLike, overrides: Sequence[Any] = ()) -> None:
        onnx, runtime = import_onnx_package("onnx"), import_onnx_package("onnxruntime")
        if not Path(path).is_file():
            raise InputError(f"{path}: no such file")
        try:
            model = onnx.load(path, load_external_data=False)
            content = json.loads({p.key: p.value for p in model.metadata_props}[METADATA_KEY])
        except Exception:  # protobuf has its own error for a damaged file
            raise InputError(f"{path}: damaged, or not written by `sunet export`") from None
        self.cfg, self.labels = read_description(str(path), content)
        if fixed := [key for key in overrides[::2] if key.startswith(IN_THE_GRAPH)]:
            raise InputError(f"{path}: {fixed[0]} is fixed in the graph. Set it when you export")
        apply_overrides(self.cfg, overrides)
        self._stride: int = content["semantic_stride"]
        self.parameter_count: int = content["parameters"]
        self._pyramid = pyramid_names(self.cfg)

        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # fusion is next
        providers = ["CPUExecutionProvider"]
        if (
            self.cfg.MODEL.DEVICE != "cpu"
            and "CUDAExecutionProvider" in runtime.get_available_providers()
        ):
            providers.insert(0, "CUDAExecutionProvider")
        options.log_severity_level = 3  # or it lists the weights that each part does not use
        inputs = ["boxes", "classes", *self._pyramid]
        mask_head = onnx.utils.Extractor(model).extract_model(inputs, ["mask_logits"])
        _end_at(model.graph, ["semantic_logits", "candidate_boxes", "class_logits", *self._pyramid])
        self._trunk, self._mask_head = (
            runtime.InferenceSession(part.SerializeToString(), options, providers)
            for part in (model, mask_head)
        )
        self.device = (
            f"ONNX Runtime ({self._trunk.get_providers()[0].removesuffix('ExecutionProvider')})"
        )

    def observe(self, image: Tensor) -> Evidence:
        outputs = self._trunk.run(None, {"image": image.contiguous().numpy()})
        semantic, boxes, class_logits = map(torch.from_numpy, outputs[:3])
        pyramid = dict(zip(self._pyramid, outputs[3:]))

        def mask_logits(boxes: Boxes, classes: Tensor) -> Tensor:
            detections = {"boxes": boxes.tensor.numpy(), "classes": classes.contiguous().numpy()}
            return torch.from_numpy(self._mask_head.run(None, detections | pyramid)[0])

        size = image.shape[1], image.shape[2]
        logits = SemanticLogits(semantic, self._stride, size, len(self.labels.stuff))
        return Evidence(logits, boxes, class_logits, mask_logits)


def _end_at(graph: Any, outputs: list[str]) -> None:
    """Drop the nodes after these tensors. `Extractor` would lose what NMS's branches read."""
    described = {value.name: copy.copy(value) for value in (*graph.value_info, *graph.output)}
    last = max(n for n, node in enumerate(graph.node) if set(node.output) & set(outputs))
    del graph.node[last + 1 :], graph.output[:], graph.value_info[:]
    graph.output.extend(described[name] for name in outputs)
