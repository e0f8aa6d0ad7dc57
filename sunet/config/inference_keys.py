"""The keys that say how the network is run, and how its outputs become segments."""

from detectron2.config import CfgNode


def add_inference_keys(node: CfgNode) -> None:
    """Add them to the `SUNET` node."""
    # Of the dense layers: "bf16", "fp16", "fp32", or "auto" for the fastest that the device has.
    node.PRECISION = "auto"
    node.COMPILE = False  # predict with torch.compile
    node.PREDICT_BATCH = 0  # pictures predicted at once; 0 for four on a GPU and one on a CPU
    # When a crowded picture may go past the limits on proposals and TEST.DETECTIONS_PER_IMAGE:
    # "always", "never", or "predicting", which keeps those limits in evaluation, as papers do.
    node.MORE_OBJECTS = "predicting"

    # Thresholds on score, overlap and stuff area are Detectron2's MODEL.PANOPTIC_FPN.COMBINE.*.
    node.FUSION = CfgNode()
    node.FUSION.NAME = "PanopticHead"  # or "AdaptiveFusion" or "HeuristicMerge"
    node.FUSION.MASK_SCALE = 4.0  # AdaptiveFusion's α
    # Share of the true instances that the panoptic head trains on; the rest teach it "unknown".
    # At 1.0 there is no unknown channel.
    node.FUSION.KEEP_FRACTION = 0.7
    # Small segments become void if the semantic branch expects a lower IoU for them.
    node.FUSION.MIN_EXPECTED_IOU = 0.0
