"""Id maps as runs of equal ids, on which areas and overlaps are counted quickly."""

from functools import cached_property

import numpy as np


class Runs:
    """An (H, W) id map as its R horizontal runs of equal ids.

    Label maps have about a hundred times fewer runs than pixels, so areas, boxes and overlaps are
    all counted on runs.

    Attributes:
        starts, lengths: (R,) where each run begins in the flattened map, and how long it is.
        ids: (U,) the distinct ids, ascending.
        owners: (R,) each run's position in `ids`.
    """

    def __init__(self, id_map: np.ndarray) -> None:
        self.shape = id_map.shape
        begins = np.ones(self.shape, dtype=bool)
        np.not_equal(id_map[:, 1:], id_map[:, :-1], out=begins[:, 1:])
        self.starts = np.flatnonzero(begins)
        self.lengths = np.diff(self.starts, append=id_map.size)
        values = id_map.ravel()[self.starts]
        self.ids = np.unique(values)
        self.owners = np.searchsorted(self.ids, values)

    @cached_property
    def areas(self) -> np.ndarray:
        """(U,) pixels of each id."""
        return np.bincount(self.owners, self.lengths).astype(np.int64)

    @cached_property
    def boxes(self) -> np.ndarray:
        """(U, 4) tight boxes x0, y0, x1, y1, with x1 and y1 one past the last pixel."""
        rows, columns = np.divmod(self.starts, self.shape[1])
        boxes = np.zeros((4, len(self.ids)), dtype=np.int64)
        boxes[:2] = max(self.shape)
        np.minimum.at(boxes[0], self.owners, columns)
        np.minimum.at(boxes[1], self.owners, rows)
        np.maximum.at(boxes[2], self.owners, columns + self.lengths)
        np.maximum.at(boxes[3], self.owners, rows + 1)
        return boxes.T

    def paint(self, values: np.ndarray) -> np.ndarray:
        """(U, ...) a value for each id -> (H, W, ...) that value at each of its pixels."""
        pixels = np.repeat(values[self.owners], self.lengths, axis=0)
        return pixels.reshape(self.shape + values.shape[1:])

    def overlaps(self, other: "Runs") -> dict[tuple[int, int], int]:
        """Pixels shared by each (id here, id there) pair that shares any."""
        starts = np.sort(np.concatenate([self.starts, other.starts]), kind="stable")
        lengths = np.diff(starts, append=self.shape[0] * self.shape[1])
        here = self.owners[np.searchsorted(self.starts, starts, side="right") - 1]
        there = other.owners[np.searchsorted(other.starts, starts, side="right") - 1]
        shared = lengths > 0
        pairs, which = np.unique((here * len(other.ids) + there)[shared], return_inverse=True)
        here, there = np.divmod(pairs, len(other.ids))
        counts = np.bincount(which, lengths[shared]).astype(np.int64)
        return dict(zip(zip(self.ids[here].tolist(), other.ids[there].tolist()), counts.tolist()))
