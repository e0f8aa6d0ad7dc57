"""Text files that name the classes of masks: one line for each value."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sunet.data.formats.parsing import read_lines
from sunet.data.records import ReadOptions, Record
from sunet.structures.colors import Color
from sunet.structures.labels import Category, LabelSpace, name_key
from sunet.structures.segments import VOID, Meaning
from sunet.utils.problems import refusal

VOID_NAMES = frozenset({"void", "ignore", "ignored"})
UNLABELLED_NAMES = frozenset({"unlabeled", "unlabelled"})

_COLOR = r"(?P<red>\d+)[\s,]+(?P<green>\d+)[\s,]+(?P<blue>\d+)"
_NAME = r"(?P<name>(?![^:]*\d[\s,]+\d)[^:;\t]+?)"  # with no row of numbers, as a colour has
# The forms that a file's lines may have. All of its lines must have the same.
LINE_FORMS = {
    "name:R,G,B::": rf"{_NAME}\s*:\s*{_COLOR}\s*(:[^:]*){{0,2}}",
    "R G B name": rf"{_COLOR}\s+{_NAME}",
    "name:::": rf"{_NAME}::[^:]*:[^:]*",
    "value name": rf"(?P<value>\d+)(\s*[:,;]\s*|\s+)(?!\d){_NAME}",
    "name": _NAME,
}


class Entry(NamedTuple):
    """A line of a label map. `value` is what masks of indices hold for it."""

    value: int
    name: str
    color: Color | None = None


def read_label_map(path: Path, by_color: bool = True) -> list[Entry]:
    """Unless the lines state their values, they count from 0.

    Args:
        by_color: whether masks may hold the colours, which must then differ.
    """
    lines = read_lines(path)
    # labelme's lists begin with a class that has the value -1.
    lines = lines[1:] if lines and lines[0][1] == "__ignore__" else lines
    if not lines:
        raise refusal(path, "lists no classes", "Give each a line such as road:128,64,128::")
    parsed = {
        form: [re.fullmatch(pattern, line) for _, line in lines]
        for form, pattern in LINE_FORMS.items()
    }
    form = max(parsed, key=lambda form: sum(match is not None for match in parsed[form]))
    entries: list[Entry] = []
    colors: dict[Color, str] = {}
    for position, ((number, line), match) in enumerate(zip(lines, parsed[form])):
        if match is None:
            raise refusal(
                path, f"line {number}, {line[:60]!r}, is not of the form `{form}`", "Mend it"
            )
        fields, name, color = match.groupdict(), " ".join(match["name"].split()), None
        if fields.get("red"):
            color = int(fields["red"]), int(fields["green"]), int(fields["blue"])
            if max(color) > 255:
                raise refusal(path, f"line {number} has a colour beyond 255", "Mend it")
            other = colors.setdefault(color, name)
            if by_color and name_key(other) != name_key(name):
                cause = f"{other} and {name} have one colour"
                raise refusal(path, cause, "Give each class its own, and export the masks again")
        entries.append(Entry(int(fields.get("value") or position), name, color))
    return entries


class MaskClasses:
    """What each value of a data set's masks stands for.

    "background", or failing that "unlabeled", marks the pixels that have no label. "void" and
    "ignore" are never scored. Lines of one name are one class. `--stuff background` makes the
    background a class like any other.

    Attributes:
        labels: the classes, each with the value of its first line as its id.
        ids: the category id of each value that stands for a class.
        unlabelled: the values of pixels that have no label.
        values, by_color: all listed values, and the value of each listed colour.
    """

    def __init__(
        self, entries: list[Entry], is_stuff: Callable[[str], bool], options: ReadOptions
    ) -> None:
        keeps_background = options.is_stuff("background")
        keys = {entry.value: name_key(entry.name) for entry in entries}
        has_background = "background" in keys.values() and not keeps_background
        blank = {"background"} if has_background else UNLABELLED_NAMES
        self.unlabelled = {value for value, key in keys.items() if key in blank}
        categories: dict[str, Category] = {}
        for value, name, color in entries:
            if keys[value] not in VOID_NAMES | UNLABELLED_NAMES | blank:
                own = color if color and any(color) else None  # black would not show in an overlay
                categories.setdefault(
                    keys[value], Category.named(value, name, not is_stuff(name), own)
                )
        self.labels = LabelSpace(categories.values(), has_background)
        self.ids = {value: categories[key].id for value, key in keys.items() if key in categories}
        self.values = set(keys)
        self.by_color = {entry.color: entry.value for entry in entries if entry.color}

    def segment(
        self, record: Record, labels: LabelSpace, value: int | None, id: int | None
    ) -> tuple[int, Meaning] | int:
        """For `panoptic_from_codes`. `id` is the object's, or None for all pixels of the class."""
        if value is None or value not in self.ids:
            return record["unlabelled"] if value in self.unlabelled else VOID
        category = labels.by_id[self.ids[value]]
        if category.isthing and id is not None:
            return len(labels) + 1 + id, Meaning(category)
        return labels.channel[category.id] + 1, Meaning(category, iscrowd=category.isthing)
