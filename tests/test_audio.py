"""Any container, rate, depth and channel count gives what the clean 16 kHz mono file would."""

import random

import av
import numpy as np
import pytest
import soundfile

from lowres.data.audio import Clip, read_clip, whole
from lowres.data.decoders import AudioError
from tests.support.tiny import tone


def chirp(rate, seconds=1):
    """Unlike a tone, it shows a shift in time."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 300 * time) * time)).astype("float32")


def encode(path, codec, rate, wave, container=None, **options):
    with av.open(str(path), "w", container, options=options) as file:
        stream = file.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([wave, wave]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))


def assert_is_the_chirp(path, error, padding=0):
    wave, clean = read_clip(whole(path)), chirp(16_000)
    assert 16_000 <= len(wave) <= 16_000 + padding
    assert np.std((wave[:16_000] - clean)[400:-400]) < error


@pytest.mark.parametrize(
    ("kind", "depth", "rate", "channels", "error"),
    [
        ("WAV", "PCM_U8", 8_000, 1, 5e-3),
        ("WAV", "ULAW", 8_000, 1, 1e-2),
        ("WAV", "PCM_24", 48_000, 6, 1e-4),
        ("WAV", "DOUBLE", 11_025, 2, 1e-4),
        ("FLAC", "PCM_16", 44_100, 2, 1e-4),
        ("AIFF", "PCM_32", 22_050, 1, 1e-4),
        ("NIST", "PCM_16", 16_000, 2, 1e-4),
        ("OGG", "VORBIS", 32_000, 2, 2e-2),
        ("OGG", "OPUS", 48_000, 1, 2e-2),
        ("MP3", "MPEG_LAYER_III", 44_100, 2, 2e-2),
    ],
)
def test_libsndfiles_formats_whatever_their_names(tmp_path, kind, depth, rate, channels, error):
    soundfile.write(tmp_path / "a.wav", np.tile(chirp(rate)[:, None], channels), rate, depth, format=kind)
    assert_is_the_chirp(tmp_path / "a.wav", error)


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("a.m4a", "aac", 44_100), ("a.m4a", "alac", 16_000), ("a.webm", "libopus", 48_000)]
)
def test_ffmpegs_formats(tmp_path, name, codec, rate):
    encode(tmp_path / name, codec, rate, chirp(rate))
    assert_is_the_chirp(tmp_path / name, 2e-2, padding=400)
    clip = whole(tmp_path / name)
    np.testing.assert_allclose(
        read_clip(clip._replace(start=7_001, samples=999)), read_clip(clip)[7_001:8_000], atol=1e-4
    )


def test_an_mp3_that_does_not_state_its_length_is_read_to_its_end(tmp_path):
    # Loud noise and then silence: the length that the first frames suggest is far too short.
    wave = np.concatenate([np.random.default_rng(0).normal(0, 0.3, 22_050), np.zeros(4 * 44_100)]).astype("float32")
    soundfile.write(tmp_path / "a.mp3", wave, 44_100, bitrate_mode="VARIABLE", compression_level=0)
    with av.open(str(tmp_path / "a.mp3")) as file:
        (tmp_path / "bare.mp3").write_bytes(b"".join(map(bytes, file.demux())))
    assert soundfile.info(tmp_path / "bare.mp3").duration < 4
    assert len(read_clip(whole(tmp_path / "bare.mp3"))) == pytest.approx(4.5 * 16_000, abs=1_600)


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 44_100])
def test_a_segment_is_that_part_of_the_whole(tmp_path, rate):
    soundfile.write(tmp_path / "a.flac", chirp(rate, 3), rate)
    chance, clip = random.Random(0), whole(tmp_path / "a.flac")
    wave = read_clip(clip)
    for _ in range(30):
        start = chance.randrange(clip.samples)
        samples = chance.choice([1, clip.samples - start, chance.randint(1, clip.samples - start)])
        np.testing.assert_allclose(read_clip(Clip(clip.path, samples, start)), wave[start : start + samples], atol=1e-5)


def test_one_channel_at_another_speed(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([tone(1, 300), tone(1, 1_000)], axis=1), 16_000)
    wave = read_clip(Clip(str(tmp_path / "a.wav"), 8_000, channel=1, speed=1.1))
    np.testing.assert_allclose(wave[200:], tone(0.5, 1_100)[200:], atol=1e-3)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(1), 16_000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:40] + b"\x00\xf0\xff\x7f" + content[44:])
    assert whole(tmp_path / "a.wav").samples == 16_000


@pytest.mark.parametrize("name", ["a.flac", "a.wav"])
def test_damage_is_found_by_the_check_or_else_on_reading(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, chirp(16_000, 3), 16_000)
    clip = whole(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match="cannot read"):
        whole(path)
    soundfile.write(path, chirp(16_000, 2), 16_000)
    with pytest.raises(AudioError, match="shorter than when it was checked"):
        read_clip(clip)


def test_a_playlist_does_not_lead_to_other_files(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(1), 16_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(AudioError, match="no known format"):
        whole(tmp_path / "list.wav")
