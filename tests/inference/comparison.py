"""Comparing two predictions whose segments are numbered differently."""

import numpy as np


def agreement(ids, others):
    """The share of pixels in segments that are each other's best match."""
    counts = np.zeros((ids.max() + 1, others.max() + 1), np.int64)
    np.add.at(counts, (ids, others), 1)
    mutual = (counts == counts.max(0)) & (counts == counts.max(1)[:, None])
    mutual[0, 1:] = mutual[1:, 0] = False  # Void matches only void.
    return counts[mutual].sum() / ids.size
