"""`sunet predict`: many sources through one predictor. Reading and writing overlap the network."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from sunet.data.checks import refuse
from sunet.data.records import ReadOptions, read_record_picture
from sunet.inference.predictor import Prediction, Predictor, Prepared
from sunet.inference.sources import Source, find_sources
from sunet.inference.writers.panoptic import PanopticWriter, panoptic_writer
from sunet.io.coco_panoptic import is_prediction_file, prediction_folders
from sunet.io.files import partial_name
from sunet.io.naming import refuse_inputs_in
from sunet.io.pictures import write_picture
from sunet.io.video import VideoReader, VideoWriter
from sunet.utils.errors import InputError
from sunet.utils.system import map_in_threads
from sunet.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)


def predict_files(
    predictor: Predictor, inputs: Sequence[str], out: Path, options: ReadOptions
) -> None:
    """Write `out`/panoptic.json, panoptic/ and overlays/. Unreadable files are skipped, and raised
    together at the end."""
    json_file = out / "panoptic.json"
    folders = prediction_folders(json_file)
    is_ours = is_prediction_file(json_file) or partial_name(json_file).exists()
    sources, dataset = find_sources(inputs, options, folders if is_ours else ())
    for folder in folders:
        refuse_inputs_in(folder, dataset.files() if dataset else {s.path for s in sources})
    if not is_ours:
        _refuse_to_overwrite(sources, *folders)
    if dataset:
        refuse(dataset, dataset.problems)
        logger.info(f"Reading {dataset.name} as a data set ({dataset.layout})")
        predictor = predictor.adapted_to(dataset)
    pictures = [source for source in sources if not source.is_video]
    with (
        panoptic_writer(json_file, predictor.labels) as writer,
        tqdm(desc="Predicting", total=len(pictures), unit="image", disable=None) as progress,
    ):
        job = _Job(predictor, writer, folders[1], progress)
        job.label_pictures(pictures)
        for source in sources:
            if source.is_video:
                job.label_video(source)
    logger.info(f"Labelled {writer.written} images: see {json_file} and {folders[1]}")
    if job.failures:
        raise InputError(f"{job.failures} of {len(sources)} files could not be read; see above")


class _Job:
    def __init__(
        self, predictor: Predictor, writer: PanopticWriter, overlays: Path, progress: tqdm
    ) -> None:
        self.predictor = predictor
        self.writer = writer
        self.overlays = overlays
        self.progress = progress
        self.failures = 0

    def label_pictures(self, sources: list[Source]) -> None:
        def read(source: Source) -> Prepared | InputError:
            try:
                record = source.record
                return self.predictor.prepare(
                    read_record_picture(record) if record else source.path
                )
            except InputError as error:
                return error

        def results() -> Iterator[tuple[Source, Prediction]]:
            for source, prepared in zip(sources, map_in_threads(read, sources, threads=1)):
                if isinstance(prepared, InputError):
                    self._report(prepared)
                    self.progress.update()
                else:
                    yield source, self.predictor.predict(prepared)

        def write(source: Source, result: Prediction) -> None:
            image_id = source.record["image_id"] if source.record else source.name
            file_name = f"{source.name}{source.path.suffix}"
            self.writer.add(result.panoptic, image_id, source.name, file_name)
            overlay = draw_overlay(result.picture, result.panoptic, result.labels)
            write_picture(self.overlays / f"{source.name}.jpg", overlay)

        self._write_all(write, results())

    def label_video(self, source: Source) -> None:
        frames = VideoReader(source.path)
        self.progress.total += frames.length
        faults = []

        def readable_frames() -> Iterator:
            try:
                yield from frames
            except InputError as error:  # the frames before it are still labelled
                faults.append(error)

        def write(index: int, result: Prediction) -> None:
            name = f"{source.name}/{index:06d}"
            self.writer.add(result.panoptic, name, name, source.path.name)
            video.add(draw_overlay(result.picture, result.panoptic, result.labels))

        with closing(VideoWriter(self.overlays / f"{source.name}.mp4", frames.rate)) as video:
            self._write_all(write, enumerate(self.predictor.stream(readable_frames())))
        for fault in faults:
            self._report(fault)

    def _write_all(self, write: Callable[..., None], results: Iterable[tuple]) -> None:
        with closing(map_in_threads(lambda pair: write(*pair), results, threads=1)) as written:
            for _ in written:
                self.progress.update()

    def _report(self, error: InputError) -> None:
        self.failures += 1
        logger.warning(error)


def _refuse_to_overwrite(sources: list[Source], pngs: Path, overlays: Path) -> None:
    for source in sources:
        overlay = f"{source.name}{'.mp4' if source.is_video else '.jpg'}"
        for file in (pngs / f"{source.name}.png", overlays / overlay):
            if file.exists():
                raise InputError(f"{file}: exists and would be overwritten. Change --out")
