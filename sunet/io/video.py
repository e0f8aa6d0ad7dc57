"""Video files as streams of RGB frames."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from sunet.utils.errors import InputError


class VideoReader:
    """Attributes: `rate` in frames per second, and the `length` that the file states."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or 25.0
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        while (frame := self._capture.read()[1]) is not None:
            count += 1
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        self._capture.release()
        if count == 0:
            cause = "not a video, or a damaged one" if self.path.exists() else "no such file"
            raise InputError(f"{self.path}: {cause}")
        if count < 0.9 * self.length - 1:  # some containers only estimate their length
            raise InputError(f"{self.path}: ends after {count} of its {self.length} frames")


class VideoWriter:
    """An MPEG-4 file, of the size of the first frame that it is given."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path = path
        self.rate = rate
        self._writer: cv2.VideoWriter | None = None

    def add(self, frame: np.ndarray) -> None:
        if self._writer is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
            self._writer = cv2.VideoWriter(str(self.path.absolute()), codec, self.rate, size)
            if not self._writer.isOpened():
                raise InputError(f"{self.path}: cannot be written")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()
