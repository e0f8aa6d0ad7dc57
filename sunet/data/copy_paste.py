"""Class-balanced copy-paste (after Ghiasi et al., 2021): rare things are seen as often as any."""

from collections import Counter, defaultdict
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from sunet.data.records import Dataset, Record, read_record_picture, read_truth
from sunet.data.statistics import objects_per_image
from sunet.system import map_in_threads

MOST_IMAGES = 400  # that objects are cut from
MOST_PER_CLASS = 60
SMALLEST_SIDE = 0.03  # of the square of an object's area, against its picture's short side
SCALES = (0.7, 1.6)


class CutOut(NamedTuple):
    """An object, at the size that it usually has in training."""

    pixels: np.ndarray  # (h, w, 4) RGB and mask
    row: float  # of its centre, from 0 at the top of its picture to 1 at the bottom


class CopyPaste:
    """Pastes `count` objects into a training crop, each of a class drawn with equal chance.

    Args:
        short_side: the usual short side of a picture in training.
    """

    def __init__(self, dataset: Dataset, count: int, short_side: float) -> None:
        self.count = count
        self.cut_outs: dict[int, list[CutOut]] = defaultdict(list)

        def cut(record: Record) -> list[tuple[int, CutOut]]:
            picture = read_record_picture(record)
            truth, found = read_truth(record, dataset.labels, picture), []
            for s in truth.segments:
                if (
                    s.isthing
                    and not s.iscrowd
                    and s.area**0.5 > SMALLEST_SIDE * min(truth.ids.shape)
                ):
                    x0, y0, x1, y1 = s.box
                    mask = np.uint8(255) * (truth.ids[y0:y1, x0:x1] == s.id)
                    pixels = np.dstack([picture[y0:y1, x0:x1], mask])
                    pixels = _scaled(pixels, short_side / min(truth.ids.shape))
                    found.append((s.category, CutOut(pixels, (y0 + y1) / 2 / len(picture))))
            return found

        records = _covering_all_classes(dataset)
        per_image = map_in_threads(cut, records)
        for found in tqdm(per_image, "Cutting objects", len(records), leave=False, disable=None):
            for category, cut_out in found:
                if len(self.cut_outs[category]) < MOST_PER_CLASS:
                    self.cut_outs[category].append(cut_out)

    def __call__(self, picture: np.ndarray, ids: np.ndarray, first_id: int) -> dict[int, int]:
        """Paste into an (H, W, 3) picture and its (H, W) ids. Returns each new id's category.

        An object keeps its height in the picture, where perspective puts things of its size.
        """
        height, width = ids.shape
        pasted = {}
        for id in range(first_id, first_id + self.count if self.cut_outs else 0):
            pasted[id] = int(np.random.choice(list(self.cut_outs)))
            choices = self.cut_outs[pasted[id]]
            pixels, row = choices[np.random.randint(len(choices))]
            pixels = _scaled(pixels, np.exp(np.random.uniform(*np.log(SCALES))))
            pixels = pixels[:, :: np.random.choice([1, -1])]
            top = round(row * height) - len(pixels) // 2
            left = np.random.randint(width) - pixels.shape[1] // 2
            part = pixels[max(-top, 0) : height - top, max(-left, 0) : width - left]
            top, left = max(top, 0), max(left, 0)
            window = np.s_[top : top + part.shape[0], left : left + part.shape[1]]
            opacity = part[..., 3:] / np.float32(255)
            picture[window] = opacity * part[..., :3] + (1 - opacity) * picture[window]
            ids[window][part[..., 3] > 127] = id
        return pasted


def _covering_all_classes(dataset: Dataset) -> list[Record]:
    """Images in an order in which every class's first comes before any class's second."""
    seen: Counter[int] = Counter()
    turn = {}
    for n, categories in enumerate(objects_per_image(dataset)):
        if categories:
            turn[n] = min(seen[category] for category in categories)
            seen.update(set(categories))
    return [dataset.records[n] for n in sorted(turn, key=turn.__getitem__)[:MOST_IMAGES]]


def _scaled(pixels: np.ndarray, scale: float) -> np.ndarray:
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
