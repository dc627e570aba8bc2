"""The parts of `lowres generate` that need no model: cutting at pauses, batching, and the output files."""

import csv
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from lowres.config.stage import DataSpec
from lowres.data.pauses import cut_at_pauses
from lowres.errors import LowresError
from lowres.inference.batching import Piece, in_batches
from lowres.inference.inputs import InputReader
from lowres.inference.outputs import file_output
from lowres.inference.questions import Question, Segment, Transcript, asking
from tests.support import manifests, tiny


def question(name, **fields):
    return Question((), asking(""), name, {"audio": name} | fields, name=Path(name))


@pytest.mark.parametrize("seed", range(10))
def test_a_recording_is_cut_only_in_its_pauses_and_no_sound_is_lost(seed):
    random, parts = np.random.default_rng(seed), []
    for _ in range(30):
        parts += [np.zeros(round(16_000 * random.choice([0.3, 0.6, 9])), "float32")]
        parts += [tiny.tone(random.uniform(0.7, 3), 317) * random.uniform(0.1, 1)]
    edges = np.cumsum(list(map(len, parts))).reshape(-1, 2)
    wave = np.concatenate(parts) + random.normal(0, 1e-3 * (seed % 2), edges.max()).astype("float32")
    pieces = np.array(cut_at_pauses(wave, 5 * 16_000))
    assert (np.diff(pieces.flatten()) >= 0).all()
    assert np.diff(pieces).max() <= 5 * 16_000
    holds = (pieces[:, :1] <= edges[:, 0]) & (edges[:, 1] <= pieces[:, 1:])
    assert (holds.sum(0) == 1).all()
    assert seed % 2 or holds.any(1).all()  # digital silence is not asked about


def test_a_steady_sound_is_cut_into_the_longest_pieces():
    assert cut_at_pauses(tiny.tone(2.5, 400), 16_000) == [(0, 16_000), (16_000, 32_000), (32_000, 40_000)]
    assert cut_at_pauses(np.zeros(40_000, "float32"), 16_000) == []


def test_answers_keep_their_order_through_bad_inputs_and_too_little_memory():
    sizes, done = [], []

    def prepare(it):
        if it.where == "bad":
            raise LowresError("unreadable")
        return [Piece(16_000 * at, word) for at, word in enumerate(it.where.split())]

    def decode(words):
        if len(words) > 2:
            raise torch.OutOfMemoryError
        sizes.append(len(words))
        return [Transcript(word.upper(), [Segment(0, 0.5, word)], word != "c") for word in words]

    questions = map(question, ["a b c", "bad", "", "你 好", "d", "e"])
    found = [result for _, result in in_batches(questions, prepare, decode, 4, done.append)]
    assert [str(it) if isinstance(it, Exception) else it[::2] for it in found] == [
        ("A B C", False), "bad: unreadable", ("", True), ("你好", True), ("D", True), ("E", True),
    ]  # fmt: skip
    assert found[0].segments == [(0, 0.5, "a"), (1, 1.5, "b"), (2, 2.5, "c")]
    assert (sizes, sum(done)) == ([2, 2, 2, 1], pytest.approx(6))


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_ffmpeg_reads_the_subtitles_as_plain_text(tmp_path, suffix):
    texts = ["<i>höher</i> & 你好", "a\n\n3\n00:00:01,000 --> 00:00:02,000"]
    asked = question("talks/a.mp3", start=3600)
    output = file_output(tmp_path / f"{{name}}{suffix}", [asked, question("b.wav")], timestamps=False)
    output.write(asked, Transcript("", [Segment(0.5, 2, texts[0]), Segment(59.99, 61, texts[1])], True))
    with av.open(tmp_path / "talks" / f"a{suffix}") as file:
        cues = [
            (it.pts, it.duration, cue.ass.decode().split(",", 8)[-1].replace("\u2060", ""))
            for it in file.demux()
            if it.size
            for cue in it.decode()
        ]
    assert cues == [(3_600_500, 1500, texts[0]), (3_659_990, 1010, " ".join(texts[1].split()))]


def test_two_recordings_never_share_a_subtitle_file(tmp_path):
    both = [question("a.wav"), question("a.mp3")]
    for name, problem in {"all.srt": "one recording", "{name}.srt": "would share"}.items():
        with pytest.raises(LowresError, match=problem):
            file_output(tmp_path / name, both, timestamps=False)


def test_a_manifest_of_any_format_is_asked_as_it_would_be_trained(tmp_path, assets):
    reader = InputReader(manifests.PROMPT, False, lambda: DataSpec(train="unread"), print)
    (tmp_path / "a.csv").write_text(f"audio,question\n{assets}/0.wav,Why?\n")
    (tmp_path / "b.csv").write_text(f"audio,text,sentence,question\n{assets}/0.wav,,x,Why?\n")
    (tmp_path / "wav.scp").write_text(f"a {assets}/0.wav\n")
    tiny.write_rows(tmp_path / "c.json", [{"audio_filepath": f"{assets}/0.wav", "offset": 0.25, "duration": 0.25}])
    tiny.write_rows(tmp_path / "d.jsonl", [manifests.conversation("<audio>How?", audios=[f"{assets}/0.wav"])])
    asked = [it for name in ("a.csv", "b.csv", ".", "c.json", "d.jsonl") for it in reader.read(tmp_path / name)]
    assert [it.fields["prompt"] for it in asked] == ["Why?", "Why?", manifests.PROMPT, manifests.PROMPT, "How?"]
    assert (asked[3].fields["start"], asked[3].audio[0].samples) == (0.25, 4000)


def test_a_spreadsheet_computes_no_cell(tmp_path):
    texts = ["=1+1", "@a", "-5 degrees", "-5", 'a "b",\nc']
    output = file_output(tmp_path / "a.csv", [asked := question("+a.wav")], timestamps=False)
    for text in texts:
        output.write(asked, Transcript(text, [], True))
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction"] for row in rows] == ["'=1+1", "'@a", "'-5 degrees", *texts[3:]]
    assert rows[0] == {"audio": "'+a.wav", "prediction": "'=1+1", "complete": "true"}
