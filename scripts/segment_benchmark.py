"""Time reading many segments of one long M4A or MP3, in random order, against decoding it once."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

from lowres.data.audio import Clip, read_clip, whole

RATE = 44_100
CODECS = {"m4a": "aac", "mp3": "libmp3lame"}


def save_recording(path: Path, minutes: int) -> None:
    """Encode a minute of stereo noise, and repeat its packets, since encoding hours of it would take long."""
    minute = np.random.default_rng(0).normal(0, 0.1, (2, 60 * RATE)).astype("float32")
    with av.open(str(path), "w") as file:
        stream = file.add_stream(CODECS[path.suffix[1:]], RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(minute, "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        packets = [bytes(packet) for packet in stream.encode(frame)]
        for number, content in enumerate(packets * minutes):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.duration = stream, stream.codec_context.time_base, stream.frame_size
            packet.pts = packet.dts = number * stream.frame_size
            file.mux(packet)


def decode(path: Path) -> None:
    with av.open(str(path)) as file:
        for frame in file.decode(audio=0):
            frame.to_ndarray()


def read_all(clips: list[Clip]) -> None:
    for clip in clips:
        read_clip(clip)


def seconds(function: Callable[..., object], argument: object) -> float:
    started = time.perf_counter()
    function(argument)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=120)
    parser.add_argument("--segments", type=int, default=1000)
    options = parser.parse_args()
    print(
        "| File | One decoding by PyAV | Measuring it, as a check does | First pass | Later pass |\n" + "|---" * 5 + "|"
    )
    for ending in CODECS:
        with tempfile.TemporaryDirectory() as name:
            os.environ["XDG_CACHE_HOME"] = name
            save_recording(path := Path(name, f"long.{ending}"), options.minutes)
            length = whole(path).samples // options.segments
            clips = [Clip(str(path), length, number * length) for number in range(options.segments)]
            random.Random(0).shuffle(clips)
            once, times = (
                seconds(decode, path),
                [seconds(whole, path), seconds(read_all, clips), seconds(read_all, clips)],
            )
            print(f"| {ending} | {once:.1f} s |", *(f"{it:.1f} s ({it / once:.2f}x) |" for it in times), flush=True)


if __name__ == "__main__":
    main()
