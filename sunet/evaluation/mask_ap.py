"""TRANSITIONAL: goes when engine/evaluation.py uses `PanopticEvaluator`."""

from detectron2.evaluation import DatasetEvaluator


def mask_ap_evaluator(*_: object) -> DatasetEvaluator:
    return DatasetEvaluator()
