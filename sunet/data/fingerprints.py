"""Knowing a picture by its content, also after it is renamed, resized, re-saved or mirrored.

A fingerprint says, for each cell of a 32×32 grid, whether it is brighter than its neighbours (1),
darker (−1) or much the same (0). That is too little to rebuild the picture from.
"""

import logging
from collections.abc import Sequence

import cv2
import numpy as np
from tqdm import tqdm

from sunet.data.records import Record, read_record_picture
from sunet.utils.system import map_in_threads

logger = logging.getLogger(__name__)

SIDE = 32
# The cosine of two fingerprints is about 0.99 for a re-saved photo, 0.8 to 0.9 for one that is
# trimmed or for two frames of a camera that stands still, and under 0.4 for different scenes.
COPY, SIMILAR = 0.93, 0.7
MOST_PICTURES = 20_000  # Decoding more would hold a run up for many minutes.
CHUNK = 256  # fingerprints that are compared at a time


def fingerprint(picture: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 -> (SIDE, SIDE) int8."""
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY).astype(np.float32)
    cells = cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    detail = cells - cv2.blur(cells, (3, 3))
    noise = 0.1 * np.abs(detail).mean() + 0.01
    return (np.sign(detail) * (np.abs(detail) > noise)).astype(np.int8)


def fingerprints(records: Sequence[Record]) -> np.ndarray:
    """(N, SIDE, SIDE). Over `MOST_PICTURES` they are all blank, and so match nothing."""
    if len(records) > MOST_PICTURES:
        logger.info(f"Sets of over {MOST_PICTURES:,} pictures are not searched for copies")
        return np.zeros((len(records), SIDE, SIDE), np.int8)
    prints = map_in_threads(lambda record: fingerprint(read_record_picture(record)), records)
    progress = tqdm(prints, "Looking for copies", len(records), leave=False, disable=None)
    return np.array(list(progress), np.int8).reshape(-1, SIDE, SIDE)


class Gallery:
    """Pictures among which to look for copies, by their (N, SIDE, SIDE) fingerprints."""

    def __init__(self, prints: np.ndarray) -> None:
        self._vectors = _unit_vectors(prints)

    def copies_of(self, prints: np.ndarray, likeness: float) -> np.ndarray:
        """(M, N) bool, for M pictures in any of their mirror images and quarter turns."""
        views = [
            np.rot90(p, turns, (1, 2)) for p in (prints, prints[:, ::-1]) for turns in range(4)
        ]
        cosines = _unit_vectors(np.concatenate(views)) @ self._vectors.T
        return (
            (cosines >= likeness).reshape(len(views), len(prints), len(self._vectors)).any(axis=0)
        )

    def holds(self, prints: np.ndarray, likeness: float = COPY) -> np.ndarray:
        """(M,) bool: whether each picture has a copy here."""
        chunks = np.split(prints, range(CHUNK, len(prints), CHUNK))
        return np.concatenate([self.copies_of(chunk, likeness).any(axis=1) for chunk in chunks])


def pack(prints: np.ndarray) -> bytes:
    """The distinct fingerprints, blank ones aside, at two bits a cell."""
    bits = np.stack([prints > 0, prints < 0], axis=1).reshape(-1, 2 * SIDE**2)
    return np.unique(np.packbits(bits[bits.any(axis=1)], axis=1), axis=0).tobytes()


def unpack(packed: bytes) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(packed, np.uint8)).view(np.int8).reshape(-1, 2, SIDE, SIDE)
    return bits[:, 0] - bits[:, 1]


def _unit_vectors(prints: np.ndarray) -> np.ndarray:
    vectors = prints.reshape(-1, SIDE**2).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
