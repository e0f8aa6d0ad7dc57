"""From a config to a fast model, with a clear message where the config is at fault."""

import traceback

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from sunet.modeling.fusion import FUSION_REGISTRY, Fusion
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.ops.optimize import optimize
from sunet.utils.errors import InputError, registered


def build_network(cfg: CfgNode) -> PanopticRCNN:
    """Detectron2's `build_model`, then `optimize`."""
    try:
        network = build_model(cfg)
    except (KeyError, AssertionError, ValueError) as error:
        if message := _config_mistake(error):
            raise InputError(message) from None
        raise
    if not isinstance(network, PanopticRCNN):
        kind = cfg.MODEL.META_ARCHITECTURE
        raise InputError(
            f"MODEL.META_ARCHITECTURE is {kind}; our commands run SUNet and EfficientPS"
        )
    return optimize(network)


def build_fusion(cfg: CfgNode) -> Fusion:
    """The fusion rule alone, with the config's thresholds."""
    return registered(FUSION_REGISTRY, cfg.SUNET.FUSION.NAME, "SUNET.FUSION.NAME")(cfg)


def _config_mistake(error: Exception) -> str | None:
    """Detectron2 rejects a config by raising. An error through anyone else's code is a bug."""
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    if modules[-1] == "fvcore.common.registry":
        return f"{error.args[0]} A part of your own needs --import MODULE"
    packages = [name.partition(".")[0] for name in modules]
    if packages[-1] == "detectron2" and set(packages) <= {"detectron2", "sunet"}:
        cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        return f"Detectron2 cannot build the config's model: {cause}"
    return None
