"""Rows against a stage's limits, in a plan and in `lowres data check`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from lowres.config.settings import Settings
from lowres.data.index import Index
from lowres.errors import LowresError
from lowres.models.chat import AUDIO
from lowres.tasks.audio_llm.task import AudioLlmTask
from tests.support.project import FIXED
from tests.support.tiny import tone, write_rows

GOOD = {"audio": "short.wav", "prompt": "Pitch?", "response": "low"}


@pytest.fixture
def plan_rows(project):
    soundfile.write(project.folder / "short.wav", tone(0.3), 16_000)
    soundfile.write(project.folder / "long.wav", tone(1.5), 16_000)
    soundfile.write(project.folder / "empty.wav", tone(0), 16_000)
    (project.folder / "text.wav").write_text("not audio")

    # The first half second of the long clip is in no row of training.
    write_rows(project.folder / "eval.jsonl", [GOOD | {"audio": "long.wav", "offset": 0, "duration": 0.5}, GOOD])

    def plan_rows(*rows, llm="llama", **data):
        lines = [row if isinstance(row, str) else json.dumps(GOOD | row) for row in rows]
        (project.folder / "rows.jsonl").write_text("\n".join(lines))
        return project.plan(project.stage(llm=llm, data={"train": "rows.jsonl", **data}), **FIXED)

    return plan_rows


def examples(plan):
    index = Index(Path(plan.train_data.index))
    return index.take(list(range(len(index))))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"audio": "gone.wav"}, "no such audio file"),
        ({"audio": "text.wav"}, "cannot read the audio"),
        ({"audio": "empty.wav"}, "no samples"),
        ({"audio": "a\0b"}, "not a usable path"),
        ({"audio": True}, "`audio` must be text"),
        ({"response": " "}, "`response` is empty"),
        ({"response": "\ud83d"}, "surrogate"),
        ('{"audio": "short.wav", "text": "low"}', "no `response`; the row has audio, text"),
        ('{"audio": "short.wav", "promt": "a", "response": "low"}', "did you mean `prompt`"),
        ('{"audio": "short.wav", "response": "a", "response": "b"}', "given twice"),
        ('{"audio": "short.wav", ', "not JSON"),
        ("3", "not a JSON object"),
        ({"offset": 0.3}, "starts at 0.3 s, and the file lasts 0.30 s"),
        ({"offset": "1,5"}, "must be in seconds"),
        ({"offset": 0, "duration": -1}, "segment is empty"),
        ({"audio": "https://example.invalid/a.wav"}, "URL is not supported"),
        ({"extra": json.loads("[" * 32 + "]" * 32)}, "more than 32 levels"),
    ],
)
def test_a_bad_row_is_named_and_only_skipped_on_request(plan_rows, row, reason):
    with pytest.raises(LowresError, match=f"rows.jsonl:3: .*{reason}"):
        plan_rows({}, "", row)
    plan = plan_rows({}, "", row, bad_rows="skip")
    assert plan.train_data.examples == 1
    assert any("1 row is unusable" in note and "rows.jsonl:3" in note for note in plan.notes)


@pytest.mark.parametrize("row", [{"audio": "long.wav"}, {"response": "low " * 40}])
def test_a_long_row_stops_the_launch_or_is_skipped(plan_rows, row):
    with pytest.raises(LowresError, match=r"rows\.jsonl:2: .*`data\.max_"):
        plan_rows({}, row, max_tokens=30)
    plan = plan_rows({}, row, max_tokens=30, too_long="skip")
    assert plan.train_data.examples == 1
    assert any("1 row is too long and will be skipped" in note for note in plan.notes)


def test_truncation_cuts_to_the_limits_and_adds_no_end_token(plan_rows):
    plan = plan_rows({"audio": "long.wav", "response": "low " * 40}, max_tokens=30, too_long="truncate")
    task = AudioLlmTask(plan.stage, None)
    (example,) = examples(plan)
    assert (example["samples"], example["context"] + example["targets"]) == (16_000, 30)
    assert task.collate([example], Settings(device="cpu")).clips.samples == [16_000]
    assert example["pieces"][-1][-1] not in task.builder.chat.stop_ids
    assert any("1 row is too long and will be truncated" in note for note in plan.notes)


def test_a_row_cut_down_to_no_target_is_bad(plan_rows):
    with pytest.raises(LowresError, match="leave no response"):
        plan_rows({}, max_tokens=8, too_long="truncate")


def test_audio_and_text_must_fit_the_llms_positions(plan_rows):
    with pytest.raises(LowresError, match="96 positions leave 92"):
        plan_rows({"response": "low " * 100}, llm="gpt2")


def test_a_file_with_no_usable_rows_is_refused(plan_rows):
    with pytest.raises(LowresError, match="no rows are left"):
        plan_rows({"audio": "gone.wav"}, bad_rows="skip")


def test_rows_without_a_prompt_get_the_stages(plan_rows):
    given, default, empty = examples(plan_rows({}, {"prompt": None}, {"prompt": ""}, prompt="Pitch?"))
    assert given["pieces"] == default["pieces"] != empty["pieces"]


def test_a_windows_path_finds_its_file(plan_rows):
    clean, windows = examples(plan_rows({}, {"audio": ".\\short.wav"}))
    assert clean | {"row": 2} == windows


def test_truncation_drops_whole_later_turns_with_their_clips(plan_rows):
    turns = [("user", "<audio>a"), ("assistant", "low"), ("user", "<audio>" + "low " * 30), ("assistant", "high")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "audios": ["short.wav"] * 2}
    (example,) = examples(plan_rows(json.dumps(row), max_tokens=30, too_long="truncate"))
    assert (len(example["pieces"]), len(example["clips"]), example["clip_count"]) == (2, 1, 1)


def test_data_check_reports_what_a_launch_would_meet_and_imports_no_torch(plan_rows, project):
    rows = [{}] * 8 + [{"audio": "long.wav", "offset": 0.5}, {"audio": "long.wav"}, {"audio": "gone.wav"}]
    plan = plan_rows(
        *rows, {"response": "low " * 300}, {"duration": 9}, too_long="skip", bad_rows="skip", eval="eval.jsonl"
    )
    arguments = "data", "check", "stage.yaml"
    found = json.loads(project.lowres(*arguments, "--json").stdout)
    assert (found["rows"], found["seconds"], found["clips"], found["outliers"]) == (10, pytest.approx(3.7), 2, 1)
    assert (found["rows"], found["eval"]["rows"]) == (plan.train_data.examples, 2)
    assert [(problem["row"], problem["kind"]) for problem in found["problems"]] == [
        (10, "too_long"),
        (11, "bad_rows"),
        (12, "too_long"),
    ]
    assert [[item["row"] for item in found[name]] for name in ("warnings", "in_both", "longest_outliers")] == [
        [13],
        [2],
        [9],
    ]
    assert [bar["rows"] for bar in found["histogram"] if bar["rows"]] == [9, 1]
    assert any("also has the audio of 1 clip" in note and "eval.jsonl:2" in note for note in plan.notes)

    done = project.lowres(
        *arguments, "--set", "data.bad_rows=error", code=2, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "10 usable rows" in done.stdout
    assert "rows.jsonl:11: no such audio file" in done.stderr
    assert "pyarrow" in done.stderr
    assert "torch" not in done.stderr.replace(str(project.folder), "")
    listing = re.findall(r"all are listed in (\S+)", done.stderr)[-1]
    assert [json.loads(line)["row"] for line in Path(listing).read_text().splitlines()] == [10, 11, 12, 13]


def test_every_warning_of_a_check_is_in_its_json_and_in_the_plan(plan_rows, project):
    soundfile.write(project.folder / "two.wav", np.stack([tone(0.3), -tone(0.3)], axis=1), 16_000)
    plan = plan_rows({}, {"question": "a", "audio": "two.wav"}, {"response": ["a", "b"]})
    done = project.lowres("data", "check", "stage.yaml", "--json")
    found = json.loads(done.stdout)
    assert [(it["kind"], it["row"]) for it in found["warnings"]] == [("cancels", 2), ("unread", 2), ("note", None)]
    assert done.stderr == "".join(f"note: {text}\n" for text in found["notes"])
    assert any("`question` will not be read, unless named in `data.columns`" in text for text in plan.notes)


def test_data_show_prints_the_rows_of_the_index(plan_rows, project):
    turns = [{"role": "user", "content": "a<audio>\x1b[2J"}, {"role": "assistant", "content": "wrong", "loss": False}]
    turns += [{"role": "user", "content": "b"}, {"role": "assistant", "content": "low"}]
    row = {"messages": turns, "audios": [{"path": "long.wav", "start": 0.25, "end": 1}]}
    plan = plan_rows(*[json.dumps(row)] * 3, eval="eval.jsonl")
    assert project.lowres("data", "show", "stage.yaml", "--rows", 1).stdout.splitlines() == [
        "rows.jsonl:1",
        r"  given   <|im_start|>user\na",
        "  audio   long.wav, 0.75 s from 0.25 s",
        r"  given   \x1b[2J<|im_end|>\n<|im_start|>assistant\nwrong<|im_end|>\n<|im_start|>user\nb<|im_end|>\n"
        r"<|im_start|>assistant\n",
        "  trained low<|im_end|>",
    ]
    shown = map(json.loads, project.lowres("data", "show", "stage.yaml", "--eval", "--json").stdout.splitlines())
    assert [
        ([id for part in it["parts"] for id in part.get("ids", [AUDIO])], it["parts"][-1]["trained"]) for it in shown
    ] == [
        ([id for piece in example["pieces"] for id in piece], True)
        for example in Index(Path(plan.eval_data.index)).take([0, 1])
    ]


def test_a_repeated_dry_run_sees_that_a_clip_has_changed(plan_rows, project):
    plan_rows({})
    soundfile.write(project.folder / "short.wav", tone(0.4), 16_000)
    assert examples(project.plan(project.folder / "stage.yaml"))[0]["samples"] == 6400
