"""Classes across data sets: joining label spaces, and finding one in another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sunet.structures.labels import UNLABELLED, Category, LabelSpace, name_key
from sunet.utils.errors import InputError, name_some

# The Robust Vision Challenge's classes that go by other names in COCO, Vistas (long and readable
# forms) and WildDash. With plain name matching, its six data sets give 109 things and 77 stuff.
SYNONYMS = {
    "pavement-merged": "sidewalk",
    "building-other-merged": "building",
    "fence-merged": "fence",
    "sky-other-merged": "sky",
    "wall-other-merged": "wall",
    "mountain-merged": "mountain",
    "water-other": "water",
    "railroad": "rail track",
    "other rider": "rider",
    "on rails": "train",
    "marking--general": "road marking",
    "lane marking - general": "road marking",
    "object--traffic-sign--front": "traffic sign",
    "traffic sign (front)": "traffic sign",
}
VISTAS_ROOTS = tuple(
    f"{root}--"
    for root in ("animal", "construction", "human", "marking", "nature", "object", "void")
)
_SYNONYMS = {name_key(name): common for name, common in SYNONYMS.items()}


def common_name(name: str) -> str:
    """A class's name across data sets. Vistas' long names lose their path."""
    last = name.rpartition("--")[2] if name.startswith(VISTAS_ROOTS) else name
    return _SYNONYMS.get(name_key(name)) or _SYNONYMS.get(name_key(last), last)


def concept(category: Category) -> tuple[str, bool]:
    """What classes of different data sets must share to be one: a name, and thing or stuff."""
    return name_key(common_name(category.name)), category.isthing


def join(spaces: Sequence[LabelSpace]) -> LabelSpace:
    """One label space for training on all. Ids are kept if all agree, and else counted from 1."""
    listed = [set(space.categories) - {UNLABELLED} for space in spaces]
    if all(categories == listed[0] for categories in listed):
        return next((space for space in spaces if space.background), spaces[0])
    joint: list[Category] = []
    for space in spaces:
        known = _match(joint, space.categories)
        joint += [category for category in space.categories if category.id not in known]
    uses = Counter(map(concept, joint))

    def name(category: Category) -> str:
        """The common name, unless one data set tells synonyms apart."""
        return common_name(category.name) if uses[concept(category)] == 1 else category.name

    return LabelSpace(
        c if c == UNLABELLED else replace(c, id=n, name=name(c)) for n, c in enumerate(joint, 1)
    )


def find_channels(model: LabelSpace, dataset: LabelSpace) -> dict[int, int]:
    """The model's semantic channel for each of the data set's category ids that it knows."""
    return _match(model.categories, dataset.categories)


def check_overlap(model: LabelSpace, dataset: LabelSpace, source: str) -> None:
    """Refuse a data set that has none of the model's classes."""
    if not find_channels(model, dataset).keys() - {UNLABELLED.id}:
        theirs, ours = (name_some(c["name"] for c in space.to_json()) for space in (dataset, model))
        raise InputError(f"{source}: the model knows none of its classes ({theirs}). It has {ours}")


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
