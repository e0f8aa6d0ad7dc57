"""What values a graph's tensors take on real pictures, and 8-bit codes for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sunet.inference.backends.onnx_graph import cut, open_session

# Weights take 7 bits. With 8, the sums of products overflow on x86 processors without VNNI.
LARGEST_WEIGHT = 63


class Code(NamedTuple):
    """A byte q stands for (q − zero) · scale."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> "Code":
        low, high = min(low, 0), max(high, 0)
        scale = max((high - low) / 255, 1e-8)
        return cls(scale, round(-low / scale))


@dataclass
class Statistics:
    """Of one tensor: for each picture, the (C,) lowest, highest and mean value of its channels."""

    lows: list[np.ndarray] = field(default_factory=list)
    highs: list[np.ndarray] = field(default_factory=list)
    means: list[np.ndarray] = field(default_factory=list)

    def add(self, values: np.ndarray) -> None:
        """Channels are the second of four axes, and otherwise the last."""
        others = (0, 2, 3) if values.ndim == 4 else tuple(range(values.ndim - 1))
        self.lows.append(values.min(axis=others))
        self.highs.append(values.max(axis=others))
        self.means.append(values.mean(axis=others))

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.lows + other.lows, self.highs + other.highs, self.means + other.means
        )

    def extent(self, factors: np.ndarray | float = 1.0) -> tuple[float, float]:
        """The lowest and the highest value, with the channels multiplied by `factors`."""
        return float(np.min(np.array(self.lows) * factors)), float(
            np.max(np.array(self.highs) * factors)
        )

    def smoothing(self, weights: np.ndarray) -> np.ndarray:
        """(C,) factors that move half of the channels' spread into a layer's (D, C) weights.

        This is SmoothQuant (Xiao et al., 2023). A transformer has a few very large channels, which
        would leave no bits for the others.
        """
        peaks = np.maximum(np.max(self.highs, axis=0), -np.min(self.lows, axis=0))
        strengths = np.abs(weights).max(axis=0)
        peaks, strengths = (np.maximum(v, 0.01 * v.max() + 1e-8) for v in (peaks, strengths))
        return np.sqrt(strengths / peaks)


def calibrate(
    model: Any, tensors: Sequence[str], images: Iterable[np.ndarray]
) -> dict[str, Statistics]:
    """Run the graph on (3, H, W) images. Tensors of integers, and empty ones, are left out."""
    session = open_session(cut(model, ["image"], tensors))
    found: dict[str, Statistics] = {}
    for image in images:
        for name, values in zip(tensors, session.run(None, {"image": image})):
            if values.size and values.ndim and values.dtype == np.float32:
                found.setdefault(name, Statistics()).add(values)
    return found


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(D, ...) floats -> int8 of that shape, and the (D,) scale of each output channel."""
    rows = weights.reshape(len(weights), -1)
    scales = np.maximum(np.abs(rows).max(axis=1), 1e-8) / LARGEST_WEIGHT
    return (rows / scales[:, None]).round().astype(np.int8).reshape(weights.shape), scales
