"""How a run went: its loss and validation PQ by step, as curves and in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Points = Sequence[tuple[int, float]]  # step, value

MOST_POINTS = 200  # A longer curve is drawn as the means of this many stretches.
# A fall in PQ must exceed both of these to be told from the noise between validations.
LEAST_FALL, LEAST_FALL_SHARE = 1.0, 0.04


@dataclass(frozen=True)
class History:
    loss: Points
    pq: Points

    def overfitting(self) -> str | None:
        """A sentence, if validation PQ has fallen from its best while the loss went on falling."""
        if not (scores := _finite(self.pq)):
            return None
        (best_step, best), (_, last) = max(scores, key=lambda point: point[1]), scores[-1]
        before = [loss for step, loss in _finite(self.loss) if step <= best_step]
        after = [loss for step, loss in _finite(self.loss) if step > best_step]
        if best - last <= max(LEAST_FALL, LEAST_FALL_SHARE * best) or not (before and after):
            return None
        if _level_at_end(after) >= _level_at_end(before):
            return None
        return (
            f"The model has begun to overfit: validation PQ fell from {best:.1f} at step "
            f"{best_step} to {last:.1f} while the loss went on falling. Use model_best.pth, "
            "and label more pictures or train for fewer steps."
        )

    def charts(self) -> list[dict[str, Any]]:
        """For each curve, its points and its axes' ticks, placed from 0 to 1 along each axis."""
        curves = {"Training loss": _finite(self.loss), "Validation PQ": _finite(self.pq)}
        last_step = max((step for points in curves.values() for step, _ in points), default=0)
        return [_chart(title, points, last_step or 1) for title, points in curves.items() if points]


def _chart(title: str, points: Points, last_step: int) -> dict[str, Any]:
    stretches = np.array_split(np.array(points, float), min(len(points), MOST_POINTS))
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    top = 1.05 * means[:, 1].max() or 1
    return {
        "title": title,
        "points": (means / (last_step, top)).tolist(),
        "x_ticks": _ticks(last_step, least_gap=1),
        "y_ticks": _ticks(top, least_gap=1e-9),
    }


def _ticks(top: float, least_gap: float) -> list[tuple[str, float]]:
    """A few round numbers from 0 to `top`, each with its place."""
    power = 10 ** math.floor(math.log10(max(top / 6, least_gap)))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= top / 6)
    return [(f"{n * gap:,.10g}", n * gap / top) for n in range(int(top / gap) + 1)]


def _finite(points: Points) -> list[tuple[int, float]]:
    return sorted((step, value) for step, value in points if math.isfinite(value))


def _level_at_end(losses: list[float]) -> float:
    return float(np.median(losses[len(losses) * 3 // 4 :]))
