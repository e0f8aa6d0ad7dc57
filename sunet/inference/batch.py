"""`sunet predict`: many sources through one predictor, in one process or shared among several."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm

from sunet.data.records import ReadOptions
from sunet.inference.folder import PredictionFolder, output_folders
from sunet.inference.job import Job
from sunet.inference.predictor import Predictor
from sunet.inference.sources import Source, find_sources, with_all_classes
from sunet.inference.writers import DEFAULT_KINDS, WRITERS
from sunet.io.files import one_writer
from sunet.io.naming import refuse_inputs_in
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)


class Tally(NamedTuple):
    labelled: int  # pictures, pages and frames that this run did
    kept: int  # those that an earlier run had finished


def predict_files(
    predictor: Predictor,
    inputs: Sequence[str],
    out: Path,
    options: ReadOptions,
    save: Sequence[str] = DEFAULT_KINDS,
) -> Tally:
    """Write the `save` kinds of output for all that `out` does not hold yet.

    Every process of a launch calls this. Unreadable files are skipped, and raised at the end.
    """
    if not save or not set(save) <= WRITERS.keys():
        raise InputError(f"cannot save {','.join(save)!r}: choose from {', '.join(WRITERS)}")
    sources, dataset = find_sources(inputs, options, out)
    if dataset:
        logger.info(f"Reading {dataset.name} as a data set ({dataset.layout})")
        predictor = predictor.adapted_to(with_all_classes(dataset, predictor.labels))
    if "yolo" in save and not predictor.labels.things:
        raise InputError("cannot save 'yolo': the format holds things only, and there are none")
    folder = PredictionFolder(out, predictor.labels, predictor.model.identity, save)
    for place in output_folders(out, folder.writers):
        refuse_inputs_in(place, dataset.files() if dataset else {s.path for s in sources})
    folder.refuse_foreign_files()

    comm.synchronize()  # All must have looked at the folder before it changes.
    with ExitStack() as held:
        _on_main_process(lambda: _start(folder, sources, held))
        job = held.enter_context(closing(Job(predictor.model, folder)))
        job.run(sources)
    tally = Tally(*map(sum, zip(*comm.all_gather((job.labelled, job.kept)))))
    earlier = f", and kept {tally.kept} from an earlier run" if tally.kept else ""
    logger.info(f"Labelled {tally.labelled} images{earlier}: see {out}")
    if job.failures:
        names = name_some(source.path.name for source in sources if source.name in job.failures)
        raise InputError(f"{len(job.failures)} of {len(sources)} files failed: {names}; see above")
    return tally


def _start(folder: PredictionFolder, sources: list[Source], held: ExitStack) -> None:
    held.enter_context(one_writer(folder.path))
    folder.start({source.name: source for source in sources if os.access(source.path, os.R_OK)})
    held.callback(folder.publish)


def _on_main_process(step: Callable[[], None]) -> None:
    """The others wait for it, and refuse if it does."""
    refusal = None
    try:
        if comm.is_main_process():
            step()
    except InputError as error:
        refusal = error
    if refusal := comm.all_gather(refusal)[0]:
        raise refusal
