"""The label space: class names, thing or stuff, and data set ids against training ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sunet.structures.colors import Color, distinct_colors


def name_key(name: str) -> str:
    """What spellings of one class name share, whatever their case, separators and accents' form."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


@dataclass(frozen=True)
class Category:
    """A class as its data set knows it. Things are countable. Colour is no part of its identity."""

    id: int
    name: str
    isthing: bool
    color: Color = field(compare=False)
    has_own_color: bool = field(default=True, compare=False)

    @classmethod
    def named(
        cls, id: int, name: str, isthing: bool, color: Sequence[int] | None = None
    ) -> "Category":
        """Without a colour, the class gets one from the `LabelSpace` that it joins."""
        if color is None:
            return cls(id, name, isthing, (128, 128, 128), has_own_color=False)
        red, green, blue = (int(channel) for channel in color)
        return cls(id, name, isthing, (red, green, blue))


# "None of these classes". A model learns it as one more stuff class on the background pixels, and
# its predictions of it are void.
UNLABELLED = Category(-1, "(unlabelled)", isthing=False, color=(0, 0, 0))


class LabelSpace:
    """The S stuff and K thing classes of a data set or a model, each group in order of id.

    A class's position in `categories` is its semantic channel: stuff comes first, so thing class
    k, as the detector numbers it, is channel S + k.

    Attributes:
        background: whether unlabelled pixels are "none of these classes". `UNLABELLED` is then the
            first stuff class. It always is where there is no other, as things must end somewhere.
    """

    def __init__(self, categories: Iterable[Category], background: bool = False) -> None:
        ordered = sorted(categories, key=lambda category: (category.isthing, category.id))
        if UNLABELLED not in ordered and (background or all(c.isthing for c in ordered)):
            ordered.insert(0, UNLABELLED)
        self.background = UNLABELLED in ordered
        uses = Counter((c.name, c.isthing) for c in ordered)
        # Classes are matched and reported by name, so namesakes are told apart by their ids.
        named = [
            replace(c, name=f"{c.name} ({c.id})") if uses[c.name, c.isthing] > 1 else c
            for c in ordered
        ]
        colors = distinct_colors(c.color for c in named if c.has_own_color)
        self.categories = tuple(
            c if c.has_own_color else replace(c, color=next(colors)) for c in named
        )
        self.stuff = tuple(c for c in self.categories if not c.isthing)
        self.things = tuple(c for c in self.categories if c.isthing)
        self.by_id = {c.id: c for c in self.categories}
        self.channel = {c.id: channel for channel, c in enumerate(self.categories)}

    def __len__(self) -> int:
        return len(self.categories)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelSpace) and self.categories == other.categories

    def __repr__(self) -> str:
        return f"LabelSpace({len(self.things)} things, {len(self.stuff)} stuff)"

    def unique_name(self, category: Category) -> str:
        """The name, marked if this is the stuff class of a name that is a thing too."""
        shared = not category.isthing and any(c.name == category.name for c in self.things)
        return f"{category.name} (stuff)" if shared else category.name

    def predicted_category(self, segment_info: dict[str, Any]) -> Category:
        """The class of one of a model's segments, which numbers things and stuff apart."""
        group = self.things if segment_info["isthing"] else self.stuff
        return group[segment_info["category_id"]]

    def to_json(self) -> list[dict[str, Any]]:
        """The `categories` of a COCO panoptic file."""
        return [
            {"id": c.id, "name": c.name, "isthing": int(c.isthing), "color": list(c.color)}
            for c in sorted(self.categories, key=lambda category: category.id)
            if c != UNLABELLED
        ]

    @classmethod
    def from_json(
        cls, categories: Iterable[dict[str, Any]], background: bool = False
    ) -> "LabelSpace":
        listed = [
            Category.named(
                int(c["id"]), str(c.get("name") or c["id"]), bool(int(c["isthing"])), c.get("color")
            )
            for c in categories
        ]
        return cls(listed, background)

    def metadata(self) -> dict[str, Any]:
        """Detectron2 metadata for a model's outputs. Its `stuff_*` span all semantic channels."""
        return {
            "thing_classes": [c.name for c in self.things],
            "thing_colors": [list(c.color) for c in self.things],
            "thing_dataset_id_to_contiguous_id": {c.id: k for k, c in enumerate(self.things)},
            "stuff_classes": [c.name for c in self.categories],
            "stuff_colors": [list(c.color) for c in self.categories],
            "stuff_dataset_id_to_contiguous_id": dict(self.channel),
        }
