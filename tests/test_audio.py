"""Any container, rate, depth and channel count gives what the clean 16 kHz mono file would."""

import random

import av
import numpy as np
import pytest
import soundfile

from lowres.data import audio, decoded_copies
from lowres.data.audio import Clip, read_clip, read_header, whole
from lowres.data.decoders import AudioError
from lowres.data.examples import clips_of
from lowres.data.long_recordings import decode_long_recordings
from tests.support.manifests import examples, lines, problems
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
        ("WAV", "GSM610", 8_000, 1, 3e-2),
        ("AU", "G721_32", 16_000, 1, 3e-2),
        ("AIFF", "DWVW_16", 16_000, 1, 1e-4),
        ("PAF", "PCM_24", 16_000, 2, 1e-4),
        ("MP3", "MPEG_LAYER_III", 44_100, 2, 2e-2),
    ],
)
def test_libsndfiles_formats_whatever_their_names(tmp_path, kind, depth, rate, channels, error):
    soundfile.write(tmp_path / "a.wav", np.tile(chirp(rate)[:, None], channels), rate, depth, format=kind)
    assert_is_the_chirp(tmp_path / "a.wav", error, padding=640 * (depth in ("GSM610", "G721_32")))
    clip = whole(tmp_path / "a.wav")
    part = read_clip(clip._replace(start=7_001, samples=999))
    np.testing.assert_allclose(part, read_clip(clip)[7_001:8_000], atol=2e-3 if depth == "OPUS" else 1e-5)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.m4a", "aac", 44_100),
        ("a.m4a", "alac", 16_000),
        ("a.webm", "libopus", 48_000),
        ("a.tta", "tta", 22_050),
        ("a.nut", "pcm_s16le", 8_000),
    ],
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


@pytest.mark.parametrize(("riff", "data"), [(2**31 - 4096, 2**31 - 4096), (2**32 - 1, 2**32 - 1), (36, 0), (0, 0)])
def test_a_wav_whose_header_states_no_size_is_whole(tmp_path, riff, data):
    soundfile.write(tmp_path / "a.wav", tone(1), 16_000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(
        content[:4] + riff.to_bytes(4, "little") + content[8:40] + data.to_bytes(4, "little") + content[44:]
    )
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.wav", "ffconcat version 1.0\nfile a.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_does_not_lead_to_other_files(tmp_path, name, text):
    soundfile.write(tmp_path / "a.mp3", tone(1), 16_000)
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(AudioError, match="no known format"):
        whole(tmp_path / name)


def test_files_that_were_joined_are_read_across_a_change_of_rate(tmp_path):
    for rate in (16_000, 32_000):
        encode(tmp_path / f"{rate}.aac", "aac", rate, chirp(rate))
    (tmp_path / "a.aac").write_bytes(b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*0.aac"))))
    assert len(read_clip(whole(tmp_path / "a.aac"))) == pytest.approx(32_000, abs=3_200)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.caf"])
def test_channels_that_cancel_are_named_and_one_can_be_chosen(read, tmp_path, name):
    wave, noise = chirp(16_000, 0.5), np.random.default_rng(0).normal(0, 0.1, (8_000, 6))
    for harmless in (noise, np.stack([wave, 0 * wave], axis=1), np.zeros((800, 2))):
        soundfile.write(tmp_path / "b.wav", harmless, 16_000)
        assert not read_header(tmp_path / "b.wav").cancels
    soundfile.write(tmp_path / "late.mp3", np.pad(np.stack([-wave, wave], axis=1), [(160_000, 0), (0, 0)]), 16_000)
    assert read_header(tmp_path / "late.mp3").cancels
    soundfile.write(tmp_path / name, np.stack([-0.8 * wave, wave], axis=1), 16_000)
    mixed = read("a.csv", f"audio,text\n{name},low")
    assert "cancel when they are mixed in 1 row; to use only the first, set `data.channel: 0`" in mixed.notes[0]
    chosen = read("a.csv", channel=1)
    assert (chosen.notes, chosen.fingerprint != mixed.fingerprint) == ([], True)
    assert np.std(read_clip(*clips_of(*examples(chosen))) - wave) < 0.02
    assert "there is no channel 2" in problems(read("a.csv", channel=2))[0][1]


def test_floats_far_beyond_full_scale_are_named_and_used_as_they_are(read, tmp_path):
    for name, scale in (("over.wav", 3), ("loud.wav", 2**15)):
        soundfile.write(tmp_path / name, scale * chirp(16_000), 16_000, "FLOAT")
    data = read("a.csv", "audio,text\nover.wav,low\nloud.wav,low")
    ((row, reason),) = problems(data)
    assert (row, len(data.index), "loud.wav reaches 13,107 times full scale" in reason) == (3, 2, True)
    assert problems(read("a.csv", prompt="the audio is not read again")) == problems(data)


@pytest.mark.parametrize(
    ("name", "codec", "has_room"),
    [("a.m4a", "aac", True), ("a.mp3", "libmp3lame", True), ("a.mp3", "libmp3lame", False)],
)
def test_a_long_recording_is_decoded_once_for_all_its_segments(read, tmp_path, monkeypatch, name, codec, has_room):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(audio, "MAX_SAMPLES_SKIPPED", 16_000)
    monkeypatch.setattr("lowres.data.long_recordings.MAX_SAMPLES_SKIPPED", 16_000)
    if not has_room:
        monkeypatch.setattr(decoded_copies, "cache_space", lambda _: 100_000)
    encode(path := tmp_path / name, codec, 22_050, chirp(22_050, 6))
    wave, said, opened, open_file = read_clip(whole(path)), [], [], audio.opened
    data = read(
        "a.jsonl", lines({"audio": name, "offset": 1 + at / 7, "duration": 1, "response": "a"} for at in range(30))
    )
    decode_long_recordings([data.index.path], said.append)
    assert ["no room for 1" in line for line in said] == [False, *[True] * (not has_room)]
    monkeypatch.setattr(audio, "opened", lambda path: opened.append(path) or open_file(path))
    for (clip,) in map(clips_of, examples(data)):
        np.testing.assert_allclose(read_clip(clip), wave[clip.start :][: clip.samples], atol=1e-5)
    assert bool(opened) != has_room
    assert len(list(tmp_path.glob("cache/lowres/decoded/*/*.f32*"))) == has_room

    encode(path, codec, 22_050, 0.5 * chirp(22_050, 6))
    assert np.std(read_clip(clip)) == pytest.approx(0.5 * np.std(wave[clip.start :]), rel=0.1)


def test_a_late_segment_of_a_file_that_seeks_opens_it_once_and_makes_no_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    soundfile.write(path := tmp_path / "a.flac", wave := chirp(16_000, 32), 16_000)
    opened, open_file = [], audio.opened
    monkeypatch.setattr(audio, "opened", lambda it: opened.append(it) or open_file(it))
    np.testing.assert_allclose(read_clip(Clip(str(path), 999, 31 * 16_000)), wave[31 * 16_000 :][:999], atol=1e-4)
    assert (opened, (tmp_path / "cache").exists()) == ([path], False)
