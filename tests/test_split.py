"""`data.eval_fraction`, and the manifest's columns that a split or a score can go by."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

from lowres.config.loading import load_stage
from lowres.config.stage import DataSpec
from lowres.data.checking import check
from lowres.data.row_columns import column_values
from lowres.errors import LowresError
from lowres.tasks.registry import open_task
from tests.support import manifests, shipped_tasks, tiny, tiny_whisper
from tests.support.project import FIXED

CLIPS = 40


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(CLIPS):
        soundfile.write(folder / f"{number}.wav", tiny.tone(0.9, 100 + 20 * number), 16_000)
    return folder


def split(path, rows=None, **keys):
    """The responses of the training rows, and of the held-out ones."""
    spec = DataSpec(train=str(path if rows is None else tiny.write_rows(path, rows)), **{"eval_fraction": 0.25} | keys)
    return [
        {row["reference"] for chunk in check(spec, name).index.in_chunks() for row in chunk} for name in spec.splits
    ]


def numbered(clips, count=CLIPS):
    return [{"audio": str(clips / f"{at}.wav"), "response": str(at), "speaker": f"s{at % 8}"} for at in range(count)]


def test_the_same_rows_are_held_out_anywhere_in_any_order(clips, tmp_path):
    train, held = split(tmp_path / "a.jsonl", numbered(clips))
    assert (len(held), train | held, train & held) == (10, set(map(str, range(CLIPS))), set())
    moved = numbered(shutil.copytree(clips, tmp_path / "elsewhere"))
    assert split(tmp_path / "b.jsonl", moved[::-1]) == [train, held]
    assert len(split(tmp_path / "c.jsonl", numbered(clips, 36))[1] - held) <= 1


def test_the_choice_stays_as_runs_have_recorded_it(clips, tmp_path):
    _, held = split(tmp_path / "a.jsonl", numbered(clips), eval_split_by="Speaker")
    assert {int(it) % 8 for it in held} == {1, 2}


@pytest.mark.parametrize("seed", range(6))
def test_no_audio_and_no_speaker_is_on_both_sides(clips, tmp_path, seed):
    draw, by = random.Random(seed), "speaker" if seed % 2 else None
    shutil.copy(clips / "0.wav", tmp_path / "copy.wav")
    paths = [*(clips / f"{at}.wav" for at in range(CLIPS)), tmp_path / "copy.wav"]
    rows = [
        {"audio": str(path), "offset": offset, "duration": 0.3, "speaker": draw.randrange(200)}
        for path in [*draw.choices(paths, k=70), paths[0], paths[-1]]
        for offset in [draw.choice([0, 0.1, 0.5]) if path in paths[1:-1] else 0]
    ]
    sides = split(tmp_path / "a.jsonl", [row | {"response": str(at)} for at, row in enumerate(rows)], eval_split_by=by)
    train, held = ([rows[int(at)] for at in side] for side in sides)
    assert len(train) + len(held) == len(rows)
    assert abs(len(held) - len(rows) / 4) <= 3

    def shared(side):
        audio = {(row["audio"].replace(str(paths[-1]), str(paths[0])), row["offset"] > 0.3) for row in side}
        return audio | {row[by] for row in side if by}

    assert not shared(train) & shared(held)


@pytest.mark.parametrize("large", ["a", "b", "c"])
def test_a_speaker_with_most_of_the_rows_is_not_held_out(clips, tmp_path, large):
    speakers = [*"aabbcc", *large * (CLIPS - 6)]
    rows = [row | {"speaker": name} for row, name in zip(numbered(clips), speakers, strict=True)]
    assert len(split(tmp_path / "a.jsonl", rows, eval_fraction=0.05, eval_split_by="speaker")[1]) == 2


def test_a_stage_is_warned_if_its_parent_trained_on_its_dev_set(project):
    def warned(parent):
        first = project.stage("first", data=parent)
        second = project.stage("second", init_from="runs/first", data={"eval_fraction": 0.3})
        return "may have seen the dev set" in "".join(project.plans(first, second, **FIXED)[1].notes)

    parents = [{}, {"eval_fraction": 0.1}, {"eval_fraction": 0.3}, {"train": str(project.assets / "eval.jsonl")}]
    assert list(map(warned, parents)) == [True, True, False, False]


def test_one_long_recording_is_split_by_its_segments_unless_times_are_trained(project, clips):
    rows = [
        {"audio": str(clips / f"{clip}.wav"), "offset": at * 0.2, "duration": 0.21, "response": f"{clip} {at}"}
        for clip in range(2)
        for at in range(4)
    ]
    assert len(split(project.folder / "one.jsonl", rows[:4])[1]) == 1
    keys = tiny_whisper.keys(project.assets / tiny_whisper.FOLDER, timestamps=True)
    data = {"train": str(tiny.write_rows(project.folder / "two.jsonl", rows)), "eval_fraction": 0.25}
    task = open_task(load_stage(project.stage(**keys, data=data)).stage)
    windows = [task.read(name).index for name in ("train", "eval")]
    assert sorted(row["reference"] for index in windows for row in index.take(range(len(index)))) == [
        "0 0 0 1 0 2 0 3",
        "1 0 1 1 1 2 1 3",
    ]


def test_a_task_that_reads_its_own_files_is_split_too(project):
    stage = load_stage(shipped_tasks.stage(project, "wakeword", data={"eval": None, "eval_fraction": 0.3})).stage
    train, held = (open_task(stage).read(name).index for name in stage.data.splits)
    positions = [*train.column("position"), *held.column("position")]
    assert (len(held), sorted(positions)) == (3, list(range(11)))
    copies = [str(shutil.copy(source.path, project.folder)) for source in stage.data.train]
    moved = load_stage(
        shipped_tasks.stage(project, "wakeword", data={"train": copies, "eval": None, "eval_fraction": 0.3})
    )
    assert [part.file for part in open_task(moved.stage).read("train").index.parts] == copies


@pytest.mark.parametrize(
    ("change", "by", "problem"),
    [
        ({}, "speakr", "no such column(.|\n)*did you mean `speaker`"),
        ({"speaker": " "}, "speaker", "a.jsonl:2: this row has no `speaker`"),
        ({"speaker": "S0."}, "speaker", "cannot be split"),
    ],
)
def test_a_split_that_cannot_be_made_is_explained(clips, tmp_path, change, by, problem):
    first, second = numbered(clips, 2)
    with pytest.raises(LowresError, match=problem):
        split(tmp_path / "a.jsonl", [first, second | change], eval_split_by=by)


def test_each_format_keeps_its_speakers(clips, tmp_path):
    path = str(clips / "0.wav")
    (tmp_path / "a.csv").write_text(f"audio,text,Speaker\n{path},low,7\n")
    parquet.write_table(pa.table({"audio": [path], "text": ["low"], "speaker": np.array([7])}), tmp_path / "a.parquet")
    cut = manifests.cut(path, "low", 0.9)
    cut["supervisions"][0]["speaker"] = "7"
    tiny.write_rows(tmp_path / "cuts.jsonl", [cut])
    for name, text in {"wav.scp": path, "text": "low", "utt2spk": "7"}.items():
        (tmp_path / name).write_text(f"a {text}\n")
    for name in ("a.csv", "a.parquet", "cuts.jsonl", "wav.scp"):
        index = check(DataSpec(train="unread", eval=str(tmp_path / name)), "eval").index
        assert column_values(index, "speaker", "--by") == ["7"], name
