"""Whisper's labels: against the stock processor's, and the windows that timed segments are gathered into."""

import re
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import transformers as hf

from lowres.cli.shown_rows import as_seen
from lowres.config.loading import load_stage
from lowres.errors import LowresError
from lowres.tasks.registry import open_built_in
from tests.support import tiny, tiny_whisper
from tests.support.project import merged

RATE = 16_000


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its window is as long as a released model's."""
    return tiny_whisper.save(tmp_path_factory.mktemp("whisper"), seconds=30, max_target_positions=448)


@pytest.fixture(scope="module")
def words(whisper):
    return hf.AutoTokenizer.from_pretrained(whisper)


@pytest.fixture
def stage(project, whisper):
    """Gives the file of a stage over these rows, whose audio is by default a second of `talk.wav`."""
    soundfile.write(project.folder / "talk.wav", np.zeros(200 * 4_000, np.int16), 4_000)

    def stage(rows, **changes):
        rows = [row if "recording" in row else {"audio": "talk.wav", "offset": 0, "duration": 1} | row for row in rows]
        manifest = str(tiny.write_rows(project.folder / "rows.jsonl", rows))
        data = {"train": manifest, "eval": manifest, "max_seconds": 30}
        return project.stage(**merged(tiny_whisper.keys(whisper) | {"data": data}, changes))

    return stage


@pytest.fixture
def read(stage):
    def read(rows, split="train", **changes):
        data = open_built_in(load_stage(stage(rows, **changes)).stage).read(split)
        if error := data.refusal():
            raise error
        return data.index.take(np.arange(len(data.index)))

    return read


@pytest.fixture
def spelled(words):
    """Gives an example's context and labels as text."""
    return lambda example: words.backend_tokenizer.decode([*example["pieces"][0], *example["pieces"][1]], False)


def test_labels_are_the_stock_processors_with_one_start_token(read, words):
    cases = [
        ({"text": "fünf Töne"}, "de", "transcribe"),
        ({"text": "Two (low) tones.", "task": "translate"}, "de", "translate"),
        ({"text": "低い音", "language": "ja"}, "ja", "transcribe"),
        ({"text": "låg", "language": "sv-SE", "task": "Transcribe"}, "sv", "transcribe"),
        ({"text": "low", "language": "French", "task": "translate"}, "fr", "translate"),
        ({"text": "isel", "language": "kw"}, "cy", "transcribe"),
        ({"text": "låg", "language": "nn"}, "no", "transcribe"),
        ({"text": "", "language": ""}, "de", "transcribe"),
    ]
    changes = {"model": {"language_tokens": {"kw": "cy", "Nynorsk": "no"}}, "data": {"empty_responses": "keep"}}
    start = words.convert_tokens_to_ids("<|startoftranscript|>")
    expected = [[[start], tiny_whisper.stock_labels(words, row["text"], *names)] for row, *names in cases]
    assert [example["pieces"] for example in read([row for row, *_ in cases], **changes)] == expected


def test_an_english_only_model_has_no_language_or_task_token(read, tmp_path):
    english = tiny_whisper.save(tmp_path / "english", multilingual=False)
    model = {"pretrained": str(english), "language": None}
    (example,) = read([{"text": "low"}], model=model)
    assert example["pieces"][1] == hf.AutoTokenizer.from_pretrained(english)("low").input_ids[1:]
    with pytest.raises(LowresError, match="English-only"):
        read([{"text": "low"}], model=model | {"language": "de"})


def test_a_row_may_have_448_labels_and_no_more(read):
    (example,) = read([{"text": "z" * 444}])
    assert example["targets"] == 448
    with pytest.raises(LowresError, match=r"(?s)rows.jsonl:2.*449 labels.*Whisper takes 448"):
        read([{"text": "low"}, {"text": "z" * 445}])


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"text": ""}, {}, "data.empty_responses: keep"),
        ({"text": "<|startoftranscript|>low"}, {}, "holds Whisper's token `<|startoftranscript|>`"),
        ({"text": "<|0.00|>low"}, {}, "holds Whisper's token `<|0.00|>`"),
        ({"language": "kw"}, {}, "model.language_tokens: {kw: CODE}"),
        ({"task": "summarize"}, {}, "can only transcribe or translate"),
        ({"duration": 31}, {}, "split these rows into segments"),
        ({}, {"model": {"language": None}}, "set `model.language`"),
        ({}, {"model": {"language": "germann"}}, "german"),
        ({}, {"model": {"language_tokens": {"kw": "xx"}}}, "no token for the language `xx`"),
        ({}, {"data": {"too_long": "truncate"}}, "would teach Whisper to invent words"),
        ({}, {"train": ["llm"]}, "`encoder` and `decoder`"),
    ],
)
def test_what_would_give_wrong_labels_is_refused(read, row, changes, message):
    with pytest.raises(LowresError, match=re.escape(message)):
        read([{"text": "low"} | row], **changes)


def test_an_audio_llm_refuses_whispers_keys(project):
    with pytest.raises(LowresError, match=r"model\.language"):
        project.plan(project.stage(model={"language": "de"}))


def timed(*segments):
    return [{"offset": start, "duration": round(end - start, 3), "text": text} for start, end, text in segments]


def spans(windows):
    return [(it["start"] / RATE, (it["start"] + it["samples"]) / RATE) for window in windows for it in window["clips"]]


def test_segments_are_gathered_as_decoding_meets_them(read, spelled):
    rows = timed((12, 25, "two"), (0.5, 10, "one"), (27, 41, "three"), (41, 44, "four"), (60, 62, "five"))
    windows = read(rows, model={"timestamps": True, "previous_text_share": 1})
    header, end = "<|startoftranscript|><|de|><|transcribe|>", "<|endoftext|>"
    first = "<|0.50|> one<|10.00|><|12.00|> two<|25.00|>"
    assert list(map(spelled, windows)) == [
        f"{header}{first}<|27.00|>{end}",  # the third segment begins in this window, and ends in the next
        f"<|startofprev|>{first}{header}<|2.00|> three<|16.00|><|16.00|> four<|19.00|>{end}",
        f"{header}<|0.00|> five<|2.00|>{end}",  # so long a gap may hold speech
    ]
    assert spans(windows) == [(0, 30), (25, 44), (60, 62)]


SKIPPING = {"model": {"timestamps": True}, "data": {"bad_rows": "skip", "too_long": "skip"}}


@pytest.mark.parametrize("text", ["<|en|>", "", "z" * 500])
def test_a_skipped_rows_speech_is_in_no_window_whatever_the_order(read, text):
    rows = timed((0, 0.7, text), (3, 5, text), (6, 7, "two"), (1, 2, "one"), (8, 9, "three"))
    assert spans(read(rows, **SKIPPING)) == [(1, 2), (6, 9)]


def test_a_skipped_row_without_times_is_taken_to_lie_beside_its_neighbours(read):
    rows = timed((0, 0.7, "none"), (1, 2, "one"), (3, 5, "none"), (6, 7, "two"), (8, 9, "three"))
    rows[0]["offset"] = rows[2]["offset"] = "soon"
    assert spans(read(rows, **SKIPPING)) == [(1, 2), (6, 9)]


def test_a_kaldi_segment_without_text_is_in_no_window(read, project):
    (folder := project.folder / "kaldi").mkdir()
    (folder / "wav.scp").write_text("talk talk.wav\n")
    (folder / "segments").write_text("a1 talk 0 2\na2 talk 6 7\na3 talk 8 9\nb1 talk 3 5\n")
    (folder / "text").write_text("a1 one\na2 two\na3 three\n")
    assert spans(read([{}], **merged(SKIPPING, {"data": {"train": str(folder)}}))) == [(0, 2), (6, 9)]


def test_another_voice_is_not_taken_as_silence(read):
    rows = timed((0, 10, "long"), (2, 3, "yes"), (5, 6, "no"), (11, 12, "one"), (13, 14, "two"))
    assert spans(read(rows, model={"timestamps": True})) == [(0, 10), (2, 3), (5, 6), (11, 14)]


def test_evaluation_gathers_short_rows_beside_a_long_one(read):
    rows = [row | {"language": "ja"} for row in timed((0, 2, "低い"), (3, 4, "音"), (5, 50, "長い"), (51, 52, "音"))]
    windows = read(rows, "eval", model={"timestamps": True})
    assert spans(windows) == [(0, 4), (5, 50), (51, 52)]
    assert [window["reference"] for window in windows] == ["低い音", "長い", "音"]


def cut_of(*segments):
    source = {"type": "file", "channels": [0], "source": "talk.wav"}
    spoken = [{"start": it["offset"], "language": "French"} | it for it in timed(*segments)]
    return {"start": 0, "duration": 50, "channel": 0, "supervisions": spoken, "recording": {"sources": [source]}}


def test_a_cuts_supervisions_are_timed_segments(read, spelled):
    (window,) = read([cut_of((1, 3, "un"), (4, 5, "deux"))], model={"timestamps": True})
    assert "<|fr|><|transcribe|><|1.00|> un<|3.00|><|4.00|> deux<|5.00|><|endoftext|>" in spelled(window)


def test_a_bad_supervision_is_named_and_the_others_are_kept(read):
    cut = cut_of((0, 1, "un"), (2, 3, "deux"), (4, 5, "<|en|>"), (6, 7, "trois"), (8, 9, "quatre"))
    assert spans(read([cut], **SKIPPING)) == [(0, 3), (6, 9)]
    with pytest.raises(LowresError, match=r"rows\.jsonl:1: only its supervision at 4 s: its text holds"):
        read([cut], model={"timestamps": True})
    with pytest.raises(LowresError, match=r"`data\.columns\.language` is `lnag`"):
        read([cut], data={"columns": {"language": "lnag"}})


@pytest.mark.parametrize("seed", range(6))
def test_every_segment_is_in_one_window_at_its_own_time(read, spelled, seed):
    random, segments, at = np.random.default_rng(seed), [], 0.0
    while (start := round(at + random.choice([0, 0, 0.3, 2, 7]), 2)) < 170:
        at = round(start + random.choice([0.5, 3, 9, 29]) * random.uniform(0.5, 1), 2)
        segments.append((start, at, f"n{len(segments)}" + "z" * random.choice([0, 20, 300])))
    share, split = seed % 3 / 2, "train" if seed < 5 else "eval"
    rows = list(random.permutation(timed(*segments)))
    windows = read(rows, split, model={"timestamps": True, "previous_text_share": share})

    found = []
    for window in windows:
        (clip,), (context, labels) = window["clips"], window["pieces"]
        assert clip["samples"] <= 30 * RATE
        assert len(context) - 1 + len(labels) <= 448
        prompt, _, text = spelled(window).partition("<|startoftranscript|>")
        times = [float(time) for time in re.findall(r"<\|([\d.]+)\|>", text)]
        assert all(a <= b <= clip["samples"] / RATE + 0.011 for a, b in pairwise(times))
        if prompt:
            assert re.sub(r"<.*?>", "", prompt)[-5:] == "".join(f" {it[2]}" for it in found)[-5:]
        for start, said, end in re.findall(r"<\|([\d.]+)\|> (\w+)<\|([\d.]+)\|>", text):
            found.append((clip["start"] / RATE + float(start), clip["start"] / RATE + float(end), said))
    assert [text for *_, text in found] == [text for *_, text in segments]
    np.testing.assert_allclose([it[:2] for it in found], [it[:2] for it in segments], rtol=0, atol=0.011)
    assert any(window["context"] for window in windows) == (share > 0 and split == "train")


@pytest.mark.parametrize(("share", "prompted"), [(0, 0), (0.25, 3), (0.5, 6), (1, 12)])
def test_the_stated_share_of_windows_has_a_prompt(read, share, prompted):
    rows = timed(*((15 * at, 15 * at + 15, "low") for at in range(13)))
    windows = read(rows, model={"timestamps": True, "previous_text_share": share}, data={"max_seconds": 20})
    assert (len(windows), sum(window["context"] > 0 for window in windows)) == (13, prompted)


def test_data_check_counts_the_windows_and_their_languages(project, stage):
    rows = [row | {"locale": "cy"} for row in timed((0, 2, "one"), (3, 4, "two"))]
    notes = project.lowres("data", "check", stage(rows, model={"timestamps": True})).stderr
    assert "gathered 2 segments into 1 window; 1.0 s between segments is taken as silence" in notes
    assert "the examples of `data.train`: 1 to transcribe `de`" in notes
    assert "`locale` will not be read, unless named in `data.columns.language`" in notes


def test_a_window_is_shown_with_its_times_and_with_its_labels_as_trained(stage):
    task = open_built_in(
        load_stage(stage([{"text": "low", "duration": 1.5}], model={"timestamps": True, "language": "de"})).stage
    )
    parts = as_seen(*task.read("train").index.take([0]), task.text_rules.spelling())["parts"]
    assert [(part["text"], part["trained"]) for part in parts] == [
        ("<|startoftranscript|>", False),
        ("<|de|><|transcribe|><|0.00|> low<|1.50|><|endoftext|>", True),
    ]
