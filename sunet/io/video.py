"""Video files as streams of RGB frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import av
import numpy as np

from sunet.utils.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".flv"}
)
TICK = Fraction(1, 90_000)  # seconds; the unit of time in the videos that we write
# VP9 plays in every build of Chromium, and unlike H.264 it allows odd sizes.
CODEC = "libvpx-vp9"
CODEC_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0", "g": "120"}


class Frame(NamedTuple):
    """A decoded frame, and the seconds at which it appears and disappears."""

    decoded: av.VideoFrame
    start: Fraction
    end: Fraction

    def pixels(self) -> np.ndarray:
        """(H, W, 3) RGB, turned as a player shows it."""
        rgb = self.decoded.to_ndarray(format="rgb24")
        return np.ascontiguousarray(np.rot90(rgb, round(self.decoded.rotation / 90)))


class VideoReader:
    """Yields every frame that can be decoded, and then raises `InputError` if any was damaged.

    Attributes:
        rate: frames per second, on average.
        length: the number of frames that the header states, which may be wrong or 0.
        pixel_aspect: how much wider than high a player shows each pixel.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as container:
            stream = container.streams.video[0]
            self.rate = stream.average_rate or stream.guessed_rate or Fraction(25)
            self.length = stream.frames
            self.pixel_aspect = stream.sample_aspect_ratio or Fraction(1)

    def __iter__(self) -> Iterator[Frame]:
        faults: list[str] = []
        count, start, end, origin = 0, Fraction(0), Fraction(0), Fraction(0)
        with self._open() as container:
            for decoded in _decode(container, faults):
                unit = decoded.time_base or container.streams.video[0].time_base
                stated = (decoded.pts or 0) * unit
                origin = origin if count else stated
                # Some containers state no times, or state them in the order of decoding.
                start = stated - origin if stated - origin > start else end
                end = start + (decoded.duration * unit or 1 / self.rate)
                count += 1
                yield Frame(decoded, start, end)
        if faults or not count:
            cause = faults[0] if faults else "it holds no picture"
            raise InputError(f"{self.path}: is damaged ({cause}); {count} frames could be read")

    def _open(self) -> Any:
        try:
            container = av.open(str(self.path.absolute()))
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror})") from None
        except av.FFmpegError:
            raise InputError(f"{self.path}: not a video, or a damaged one") from None
        if not (container.streams.video and container.streams.video[0].codec_context):
            container.close()
            raise InputError(f"{self.path}: holds no video that can be decoded")
        return container


def _decode(container: Any, faults: list[str]) -> Iterator[av.VideoFrame]:
    packets = container.demux(video=0)
    while True:
        packet, frames = None, []
        try:
            with _logged_errors(faults):  # Only the log tells of a cut Matroska file.
                packet = next(packets, None)
            if packet is None:
                return
            frames = packet.decode()
        except av.FFmpegError as error:
            faults.append(error.strerror or str(error))
        if any(part.is_corrupt for part in (packet, *frames) if part is not None):
            faults.append("a frame is incomplete")
        yield from frames


@contextmanager
def _logged_errors(faults: list[str]) -> Iterator[None]:
    level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as lines:
            yield
        faults += [message.strip() for _, _, message in lines]
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeats)


class VideoWriter:
    """An MP4 that browsers play, of the size of the first frame that it is given."""

    def __init__(
        self, file: Path | IO[bytes], rate: Fraction | int, pixel_aspect: Fraction | int = 1
    ) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._stream: Any = self._container.add_stream(CODEC, rate, CODEC_OPTIONS, time_base=TICK)
        self._encoder = cast(Any, self._stream.codec_context)
        self._encoder.colorspace = 5  # BT.601, by which RGB is converted
        self._encoder.sample_aspect_ratio = Fraction(pixel_aspect)
        self._rate = Fraction(rate)
        self._durations: dict[int, int] = {}  # in ticks, by start, of the frames in the encoder
        self._count = 0

    def add(self, rgb: np.ndarray, timed_like: Frame | None = None) -> None:
        if not self._count:
            self._encoder.height, self._encoder.width = rgb.shape[:2]
        steady = self._count / self._rate, (self._count + 1) / self._rate
        start, end = (timed_like.start, timed_like.end) if timed_like else steady
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
        frame.pts, frame.time_base = round(start / TICK), TICK
        self._durations[frame.pts] = round((end - start) / TICK)
        self._count += 1
        self._write(frame)

    def close(self) -> None:
        if self._count:
            self._write(None)
        self._container.close()

    def _write(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)
