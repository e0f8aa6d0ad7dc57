"""What `check` holds in memory."""

import weakref

import sunet
from sunet.data import survey
from tests.support import write_panoptic


def test_check_keeps_no_id_map(tmp_path, monkeypatch):
    find_problems, maps = survey.find_problems, []

    def watched(dataset, visit):
        def watch(record, picture, truth):
            maps.append(weakref.ref(truth.ids))
            visit(record, picture, truth)

        problems = find_problems(dataset, watch)
        assert [reference() is None for reference in maps] == [True] * 3
        return problems

    monkeypatch.setattr(survey, "find_problems", watched)
    assert sunet.check(write_panoptic(tmp_path)).splits["all"].labelled == len(maps) == 3
