"""Invariants, on seeded generated cases."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sunet.evaluation.pq import match_segments, summarize
from sunet.inference.folder import PredictionFolder
from sunet.inference.writers.base import Labelled
from sunet.modeling.fusion import AdaptiveFusion, HeuristicMerge, PanopticHead
from sunet.structures.runs import Runs
from sunet.structures.segments import Meaning, Panoptic
from sunet.structures.standard_labels import CITYSCAPES
from tests.modeling.test_fusion import random_case
from tests.support import read_all

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

numberings = st.lists(st.integers(1, 2**24 - 1), min_size=5, max_size=5, unique=True)
meanings = st.lists(
    st.builds(Meaning, st.sampled_from(CITYSCAPES.categories[9:13]), st.booleans()),
    min_size=5,
    max_size=5,
)


def layouts(shape=None):
    return arrays(
        np.int32,
        shape or array_shapes(min_dims=2, max_dims=2, max_side=9),
        elements=st.integers(0, 5),
    )


def numbered(layout, ids, meanings):
    segments = {id: meaning for n, (id, meaning) in enumerate(zip(ids, meanings), 1) if n in layout}
    return Panoptic(np.array([0, *ids], dtype=np.int32)[layout], segments)


@seeded
@given(
    st.sampled_from([PanopticHead, AdaptiveFusion, HeuristicMerge]),
    st.integers(0, 10**6),
    st.integers(0, 15),
    st.tuples(st.integers(1, 130), st.integers(1, 130)),
    st.integers(0, 400),
)
def test_every_pixel_has_one_id_and_the_segments_list_them(rule, seed, count, size, limit):
    fusion = rule(score_threshold=0.5, overlap_threshold=0.4, stuff_area_limit=limit)
    semantic, things = random_case(seed, count)
    ids, segments = fusion(semantic, things, size).panoptic_seg(semantic.numbering)
    assert ids.shape == size and [s["id"] for s in segments] == list(range(1, int(ids.max()) + 1))
    assert [s["area"] for s in segments] == ids.flatten().bincount()[1:].tolist()
    stuff = [s for s in segments if not s["isthing"]]
    assert all(s["area"] >= limit for s in stuff) and len({s["category_id"] for s in stuff}) == len(
        stuff
    )


@seeded
@given(layouts(), numberings, meanings)
def test_labels_survive_a_write_and_a_read(tmp_path_factory, layout, ids, meanings):
    original, path = (
        numbered(layout, ids, meanings),
        tmp_path_factory.mktemp("labels") / "panoptic.json",
    )
    flags = [segment.iscrowd for segment in original.segments if segment.isthing]
    assume(not (flags and all(flags)))  # A file of nothing but crowds means objects by them.
    folder = PredictionFolder(path.parent, CITYSCAPES, {}, ["panoptic"])
    folder.add(Labelled(original, None, "a/é.1", "é 1", "a/é.1.jpg"), "a", "x")
    folder.publish()
    dataset, (copy,) = read_all(path)
    assert np.array_equal(copy.ids, original.ids) and copy.segments == original.segments
    assert dataset.labels == CITYSCAPES


@seeded
@given(layouts((6, 7)), layouts((6, 7)), meanings, st.lists(numberings, min_size=4, max_size=4))
def test_pq_ignores_the_numbering_of_ids(truth, other, meanings, ids):
    prediction = np.where(other > 3, other, truth)
    first, second = (
        summarize(
            match_segments(numbered(truth, a, meanings), numbered(prediction, b, meanings)),
            CITYSCAPES,
        )
        for a, b in (ids[:2], ids[2:])
    )
    assert first == pytest.approx(second, nan_ok=True)


@seeded
@given(layouts((5, 8)), layouts((5, 8)))
def test_counting_runs_equals_counting_pixels(first, second):
    pairs, counts = np.unique([first.ravel(), second.ravel()], axis=1, return_counts=True)
    assert Runs(first).overlaps(Runs(second)) == dict(zip(map(tuple, pairs.T.tolist()), counts))
