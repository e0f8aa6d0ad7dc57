import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

import sunet
from sunet.io.video import VideoReader
from tests.inference.color_model import listed, predict


def encode(path, times, codec="mpeg4", audio_seconds=0, degrees=0):
    """Noise at the given tenths of a second."""
    with av.open(path, "w") as container:
        video = container.add_stream(codec, 10, width=64, height=48)
        video.set_display_rotation(degrees)
        audio = audio_seconds and container.add_stream("aac", 8000, layout="mono")
        for time in times:
            noise = np.random.default_rng(time).integers(256, size=(48, 64, 3), dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(noise)
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            silence = np.zeros((1, 8000 * audio_seconds), np.float32)
            sound = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux([*audio.encode(sound), *audio.encode()])
    return path


def test_a_video_with_uneven_frames_and_longer_audio_is_whole_and_keeps_its_times(tmp_path):
    clip = encode(tmp_path / "clip.mkv", [0, 1, 7, 8, 20], audio_seconds=9)
    assert predict(clip, tmp_path / "out", ("overlay",)) == (5, 0)
    with av.open(tmp_path / "out" / "overlays" / "clip.mp4") as drawn:
        assert drawn.streams.video[0].codec.name == "vp9" and drawn.duration == 2.1e6
        assert [frame.time for frame in drawn.decode()] == pytest.approx([0, 0.1, 0.7, 0.8, 2])


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_a_video_cut_by_a_twelfth_is_reported_on_every_run(tmp_path, suffix):
    content = (clip := encode(tmp_path / f"clip{suffix}", range(24))).read_bytes()
    clip.write_bytes(content[: len(content) * 11 // 12])
    for _ in range(2):
        with pytest.raises(sunet.InputError, match="1 of 1"):
            predict(clip, tmp_path / "out", ("panoptic", "overlay"))
    frames = len(list(VideoReader(tmp_path / "out" / "overlays" / "clip.mp4")))
    assert 15 < frames == len(listed(tmp_path / "out")) < 24


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_a_video_cut_without_encoding_is_whole(tmp_path):
    clip, cut = encode(tmp_path / "clip.mp4", range(30), "libx264"), tmp_path / "cut.mp4"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-ss", "2.5", "-i", clip, "-c", "copy", cut], check=True
    )
    whole, kept = ([frame.pixels() for frame in VideoReader(path)] for path in (clip, cut))
    assert VideoReader(cut).length > 5 and np.array_equal(kept, whole[25:])


def test_a_phones_video_is_turned_as_a_player_turns_it(tmp_path):
    (plain,), (turned,) = (
        VideoReader(encode(tmp_path / f"{d}.mp4", [0], degrees=d)) for d in (0, 90)
    )
    assert np.array_equal(turned.pixels(), np.rot90(plain.pixels()))
