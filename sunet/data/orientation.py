"""Whether labels lie on photos as their EXIF tags turn them, or on the stored pixels."""

from dataclasses import replace

from sunet.data.records import Dataset, ReadOptions, Record
from sunet.io.pictures import Header, read_header
from sunet.utils.errors import InputError, name_some
from sunet.utils.problems import Problem


def fit_to_pictures(dataset: Dataset, options: ReadOptions, follows_exif: bool) -> Dataset:
    """Give the records their pictures' sizes where they have none, and settle `as_stored`.

    A quarter turn swaps height and width, so the size that the labels state shows how they were
    drawn. Such pictures settle the rest. Failing that, `options.exif` or `follows_exif` must.
    """
    problems, verdicts = [], set()
    doubtful: list[tuple[Record, Header]] = []
    for record in dataset.records:
        stated = record["height"], record["width"]
        if dataset.kind and all(stated):
            continue  # a benchmark's pictures are many, and upright
        try:
            header = read_header(record["file_name"])
        except InputError:  # the checks report it, together with all else that is wrong
            continue
        if header.pages > 1 and record["pan_seg_file_name"]:
            cause = f"has {header.pages} pages, and the labels do not say which they belong to"
            problems.append(Problem(record["file_name"], cause, "Save each page as a file"))
        if header.size != header.stored_size and stated in (header.size, header.stored_size):
            record["as_stored"] = stated == header.stored_size
            verdicts.add(record["as_stored"])
        elif header.orientation != 1:
            doubtful.append((record, header))
        elif not all(stated):
            record["height"], record["width"] = header.size

    as_stored = options.exif == "ignore" if options.exif else verdicts == {True}
    for record, header in doubtful:
        record["as_stored"] = as_stored
        if not (record["height"] and record["width"]):
            record["height"], record["width"] = header.stored_size if as_stored else header.size
    is_settled = options.exif or len(verdicts) == 1 or (follows_exif and not verdicts)
    if not is_settled and (names := [r["name"] for r, _ in doubtful if r["pan_seg_file_name"]]):
        cause = (
            f"an EXIF tag turns {name_some(names, 3)}, and nothing shows whether the labels were "
            "drawn on the turned photos or on the stored pixels"
        )
        fix = "Give --exif apply or --exif ignore; `sunet check --out DIR` shows which fits"
        problems.append(Problem(dataset.name, cause, fix))
    notes = ("The labels lie on the stored pixels, so EXIF tags are ignored",) * (
        any(record["as_stored"] for record in dataset.records)
    )
    return replace(dataset, problems=(*dataset.problems, *problems), notes=dataset.notes + notes)
