"""Classes across data sets: joining label spaces, and finding one in another."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sunet.labels import UNLABELLED, Category, LabelSpace


def concept(category: Category) -> tuple[str, bool]:
    """What classes of different data sets must share to be one: a name, and thing or stuff."""
    return re.sub(r"[\s_-]+", " ", category.name.casefold()).strip(), category.isthing


def join(spaces: Sequence[LabelSpace]) -> LabelSpace:
    """One label space for training on all. Ids are kept if all agree, and else counted from 1."""
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    joint: list[Category] = []
    for space in spaces:
        known = _match(joint, space.categories)
        joint += [category for category in space.categories if category.id not in known]
    return LabelSpace(c if c == UNLABELLED else replace(c, id=n) for n, c in enumerate(joint, 1))


def find_channels(model: LabelSpace, dataset: LabelSpace) -> dict[int, int]:
    """The model's semantic channel for each of the data set's category ids that it knows."""
    return _match(model.categories, dataset.categories)


def _match(known: Sequence[Category], wanted: Sequence[Category]) -> dict[int, int]:
    """Position in `known` for ids of `wanted`, one to one. Equal names go before equal concepts."""
    found: dict[int, int] = {}
    for key in (lambda category: (category.name, category.isthing), concept):
        taken = set(found.values())
        free = {key(c): position for position, c in enumerate(known) if position not in taken}
        for category in wanted:
            if category.id not in found and key(category) in free:
                found[category.id] = free.pop(key(category))
    return found
