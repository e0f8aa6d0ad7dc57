"""Masks as polygons."""

from collections import defaultdict
from itertools import pairwise

import cv2
import numpy as np

# Simplifying may move an outline by this share of its piece's thickness (area over perimeter),
# within these limits in pixels. That costs a few percent of IoU.
TOLERANCE_SHARE = 0.15
TOLERANCE_LIMITS = 0.9, 4.0
SPECK_SHARE = 0.002  # Simplifying drops pieces and holes under this share of the mask.


def trace_polygons(
    mask: np.ndarray, *, simplify: bool = False, hidden: np.ndarray | None = None
) -> list[np.ndarray]:
    """One (N, 2) polygon of x, y for each piece of an (H, W) bool mask, the largest first.

    The points are pixels of the mask, so the outline counts as inside. Polygon formats have no
    holes: each is joined to the outline by a cut of no width.

    Args:
        simplify: keep few enough points for a person to edit, at the price of exactness.
        hidden: (H, W) bool, the pixels that other shapes will cover. They need no holes.
    """
    solid = np.pad(mask, 1).view(np.uint8)
    rings, hierarchy = cv2.findContours(solid, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    rings = [ring[:, 0] for ring in rings]
    areas = [cv2.contourArea(ring) + len(ring) / 2 for ring in rings]
    speck = min(SPECK_SHARE * np.count_nonzero(mask), max(areas)) if simplify else 0
    parents = hierarchy[0, :, 3].tolist()
    holes = defaultdict(list)
    for ring, area, parent in zip(rings, areas, parents):
        if parent >= 0 and (area < speck or _is_hidden(ring - 1, mask, hidden)):
            cv2.fillPoly(solid, [ring], 1)
        elif parent >= 0:
            holes[parent].append(ring)

    polygons = []
    for piece in np.argsort(areas)[::-1]:
        if parents[piece] < 0 and areas[piece] >= speck:
            stretches = _walk_around(solid, rings[piece], holes[piece])
            if simplify:
                thickness = areas[piece] / len(rings[piece])
                tolerance = np.clip(TOLERANCE_SHARE * thickness, *TOLERANCE_LIMITS)
                stretches = [_straighten(stretch, tolerance) for stretch in stretches]
            polygons.append(_corners(np.concatenate(stretches)) - 1)
    return polygons


def _is_hidden(hole: np.ndarray, mask: np.ndarray, hidden: np.ndarray | None) -> bool:
    if hidden is None:
        return False
    x, y, width, height = cv2.boundingRect(hole)
    window = np.s_[y : y + height, x : x + width]
    inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [hole], 1, offset=(-x, -y))
    return bool((mask[window] | hidden[window])[inside > 0].mean() > 0.9)


def _walk_around(
    solid: np.ndarray, outline: np.ndarray, holes: list[np.ndarray]
) -> list[np.ndarray]:
    """The stretches of one closed path along an outline and all of its holes.

    Each cut runs straight up from the top of a hole to the first edge, so it crosses no hole.
    """
    holes = [np.roll(hole, -hole[:, 1].argmin(), axis=0) for hole in holes]
    rings = [outline, *sorted(holes, key=lambda hole: hole[0, 1])]
    place_of: dict[tuple[int, ...], tuple[int, int]] = {}
    cuts = defaultdict(list)
    for number, (above, hole) in enumerate(pairwise(rings)):
        place_of.update({tuple(point): (number, n) for n, point in enumerate(above.tolist())})
        x, y = hole[0].tolist()
        ring, position = place_of[x, y + 1 - int(solid[y::-1, x].argmin())]
        cuts[ring].append((position, number + 1))

    stretches = []
    ahead: list[int | np.ndarray] = [0]  # rings to walk around, and stretches to walk along
    while ahead:
        if not isinstance(step := ahead.pop(), int):
            stretches.append(step)
            continue
        closed, end = np.vstack([rings[step], rings[step][:1]]), None
        for position, child in sorted(cuts[step], reverse=True):
            ahead += [closed[position:end], child]
            end = position + 1
        ahead.append(closed[:end])
    return stretches


def _straighten(stretch: np.ndarray, tolerance: float) -> np.ndarray:
    """Fewer points between the same two ends. OpenCV would move the ends of a closed path."""
    far = np.abs(stretch - stretch[0]).sum(axis=1).argmax()
    is_closed = (stretch[0] == stretch[-1]).all()
    parts = [stretch[: far + 1], stretch[far:]] if is_closed else [stretch]
    return np.vstack([cv2.approxPolyDP(part, tolerance, closed=False)[:, 0] for part in parts])


def _corners(path: np.ndarray) -> np.ndarray:
    """The points at which a closed path turns, repeated if there are fewer than three."""
    moved = path[(path != np.roll(path, 1, axis=0)).any(axis=1)]
    arriving = moved - np.roll(moved, 1, axis=0)
    turns = moved[(arriving != np.roll(arriving, -1, axis=0)).any(axis=1)]
    return turns if len(turns) >= 3 else np.resize(turns if len(turns) else path[:1], (3, 2))
