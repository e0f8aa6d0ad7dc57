"""Which classes a data set has, and which of them are stuff, where its files do not say."""

from collections import Counter
from collections.abc import Callable, Iterable
from os import PathLike

from sunet.data.records import ReadOptions
from sunet.structures.labels import UNLABELLED, Category, LabelSpace, name_key
from sunet.utils.errors import name_some
from sunet.utils.problems import Problem


def needs_stuff(source: str | PathLike, cause: str, names: Iterable[str]) -> Problem:
    return Problem(
        source,
        f"{cause}, so things cannot be told from stuff",
        f'Name the stuff classes with --stuff NAME,... (--stuff "" for none). The classes are '
        f"{name_some(names, 30)}",
    )


def drawn_classes(
    uses: Counter[str], options: ReadOptions, is_stuff: Callable[[str], bool]
) -> tuple[LabelSpace, dict[str, int]]:
    """The classes of a format that has no list of them, and the id of each name in `uses`.

    Spellings of one name are one class, called as the commonest is. Classes that `options.known`
    has keep their ids there, and new ones follow by name. Its other classes are not taken over,
    or the same labels would score differently from model to model.
    """
    commonest_last = sorted(uses, key=lambda name: (uses[name], name))
    names = sorted({name_key(name): name for name in commonest_last}.values())
    listed = options.known.categories if options.known else ()
    known = {name_key(c.name): c for c in listed if c != UNLABELLED}
    next_id, categories = max((c.id for c in listed), default=0), {}
    for name in names:
        if category := known.get(name_key(name)):
            # A class that the model has as stuff stays so, whatever else `--stuff` adds.
            isthing = category.isthing and not is_stuff(name)
            category = Category.named(category.id, category.name, isthing, category.color)
        else:
            next_id += 1
            category = Category.named(next_id, name, not is_stuff(name))
        categories[name_key(name)] = category
    ids = {name: categories[name_key(name)].id for name in uses}
    return LabelSpace(categories.values(), background=True), ids


def counted(count: int, what: str, places: Iterable[object] = (), most: int = 3) -> tuple[str, ...]:
    """A note for `Dataset.notes`, or none if the count is 0."""
    some = name_some(places, most)
    return (f"{what}: {count:,}" + (f" ({some})" if some else ""),) if count else ()
