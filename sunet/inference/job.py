"""One process's share of a prediction: reading, the network and writing, side by side."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from detectron2.utils import comm
from tqdm import tqdm

from sunet.inference.folder import PredictionFolder
from sunet.inference.sources import Part, Source
from sunet.inference.trained_model import TrainedModel
from sunet.inference.writers.base import Labelled
from sunet.inference.writers.overlay import frame_ids_file
from sunet.io.coco_panoptic import read_id_png
from sunet.io.files import replacing
from sunet.io.video import Frame, VideoReader, VideoWriter
from sunet.structures.segments import Meaning, Panoptic
from sunet.utils.errors import InputError
from sunet.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)

LARGE_PIXELS = 25_000_000  # A larger picture is written before the next is read, to save memory.
LISTING_SHARE = 0.05  # At most this share of the time goes into rewriting the listings.

Task = tuple[Source, Part]
Prepared = tuple[Source, Part, np.ndarray, dict[str, Any]]  # with the picture and its sample


class Job:
    """Processes take the pictures in turn, and pass over those that the folder already has.

    Attributes:
        labelled, kept: how many pictures this process did, and how many it passed over.
        failures: what went wrong, by the name of the source.
    """

    def __init__(self, model: TrainedModel, folder: PredictionFolder) -> None:
        self.model = model
        self.folder = folder
        self.labelled = self.kept = 0
        self.failures: dict[str, str] = {}
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._writing: Future[None] = self._writer.submit(lambda: None)
        self._listing_due = 0.0
        quiet = None if comm.is_main_process() else True
        self._progress = tqdm(desc="Predicting", unit="image", disable=quiet)

    def run(self, sources: list[Source]) -> None:
        stills = [source for source in sources if not source.is_video]
        self._progress.total = len(stills)
        self._label(stills)
        for video in (source for source in sources if source.is_video):
            self._label([video])
            is_due = self.folder.has(video.name_of(0)) and not self.folder.has(video.name)
            if is_due and "overlay" in self.folder.writers and comm.is_main_process():
                with self._reporting(video):
                    self._draw_video(video)
        self._wait_for_all()

    def close(self) -> None:
        """A picture that is being written is finished first."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._progress.close()

    def _label(self, sources: list[Source]) -> None:
        tasks = self._own_tasks(sources)

        def read_batch() -> list[Prepared]:
            return list(islice(chain.from_iterable(map(self._read, tasks)), self.model.batch_size))

        reading = self._reader.submit(read_batch)
        while batch := reading.result():
            if any(picture.size > 3 * LARGE_PIXELS for _, _, picture, _ in batch):
                self._segment(batch)
                self._writing.result()
                batch.clear()
                reading = self._reader.submit(read_batch)
            else:
                reading = self._reader.submit(read_batch)
                self._segment(batch)
        self._wait_for_all()

    def _own_tasks(self, sources: list[Source]) -> Iterator[Task]:
        for position, source in enumerate(sources):
            with self._reporting(source):
                if source.is_video:
                    self._progress.total += VideoReader(source.path).length
                for part in source.parts():
                    self._progress.total += bool(part.number and not source.is_video)
                    self._progress.update()
                    if (position + (part.number or 0)) % comm.get_world_size() != comm.get_rank():
                        continue
                    # The file is hashed before it is read, so a change in between is not missed.
                    if source.digest and self.folder.has(source.name_of(part.number)):
                        self.kept += 1
                    else:
                        yield source, part

    def _read(self, task: Task) -> Iterator[Prepared]:
        source, part = task
        with self._reporting(source):
            yield source, part, (picture := part.read()), self.model.prepare(picture, part.video)

    def _segment(self, batch: list[Prepared]) -> None:
        try:
            panoptics = self.model.segment([sample for *_, sample in batch])
        except InputError as error:
            if len(batch) == 1:
                self._fail(batch[0][0], error)
            else:  # They are tried one by one, so that only the picture at fault fails.
                for prepared in batch:
                    self._segment([prepared])
            return
        for (source, part, picture, _), panoptic in zip(batch, panoptics):
            self._writing.result()
            self._writing = self._writer.submit(self._write, source, part, picture, panoptic)

    def _write(self, source: Source, part: Part, picture: np.ndarray, panoptic: Panoptic) -> None:
        file_name = source.path.name if source.is_video else source.name + source.path.suffix
        original = source.path if part.number is None and not source.as_stored else None
        name, id = source.name_of(part.number), source.image_id(part.number)
        item = Labelled(panoptic, picture, name, id, file_name, original, source.is_video)
        with self._reporting(source):
            self.folder.add(item, source.name, source.digest)
            self.labelled += 1
        self._publish_if_due()

    def _publish_if_due(self) -> None:
        if comm.is_main_process() and (start := time.monotonic()) > self._listing_due:
            self.folder.publish()
            self._listing_due = start + (time.monotonic() - start) / LISTING_SHARE

    def _wait_for_all(self) -> None:
        """Until every process has written all that it labelled, and has told of its failures."""
        self._writing.result()
        for failures in comm.all_gather(self.failures):
            for name in sorted(failures.keys() - self.failures.keys()):
                self.failures[name] = failures[name]
                logger.warning(failures[name])

    def _draw_video(self, source: Source) -> None:
        name, labels = f"overlays/{source.name}.mp4", self.model.labels
        files = {kind: {name: None} if kind == "overlay" else {} for kind in self.folder.writers}
        entry = {"name": source.name, "source": source.name, "digest": source.digest}
        frames = VideoReader(source.path)

        def readable_frames() -> Iterator[Frame]:
            with suppress(InputError):  # The damage has been reported.
                yield from frames

        with (
            self.folder.adding(entry | {"files": files}),
            replacing(self.folder.path / name) as file,
            closing(VideoWriter(file, frames.rate, frames.pixel_aspect)) as video,
        ):
            for number, frame in enumerate(readable_frames()):
                picture, frame_name = frame.pixels(), source.name_of(number)
                if self.folder.has(frame_name):
                    ids = read_id_png(self.folder.path / frame_ids_file(frame_name))
                    meanings = {
                        s["id"]: Meaning(labels.by_id[s["category_id"]], score=s.get("score"))
                        for s in self.folder.entry(frame_name)["segments"]
                    }
                    picture = draw_overlay(picture, Panoptic(ids, meanings), labels)
                video.add(picture, frame)

    def _fail(self, source: Source, error: InputError) -> None:
        named = str(source.path) in str(error)
        self.failures[source.name] = str(error) if named else f"{source.path}: {error}"
        logger.warning(self.failures[source.name])

    @contextmanager
    def _reporting(self, source: Source) -> Iterator[None]:
        """Bad input fails its own source, and the job goes on."""
        try:
            yield
        except InputError as error:
            self._fail(source, error)
