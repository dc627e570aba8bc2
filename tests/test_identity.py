"""A run knows its audio, its models and its `init_from` by their content, wherever they are."""

import json
import shutil
import signal

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

import lowres
from lowres.errors import LowresError
from lowres.files import locations
from lowres.run.folder import RunFolder
from tests.support import tiny
from tests.support.mishaps import Pause, in_workers, line_stage, mishap
from tests.support.project import FIXED, REPOSITORY, Project, final_weights, log_lines, self_contained, set_flags
from tests.support.running import Running

FLAGS = ["--profile", "cpu", *set_flags(**FIXED)]
# The workers run this code when step 2 begins.
AT_STEP_2 = """
import os, pathlib
from lowres.train import loop
step = loop.forward_backward
def forward_backward(job, number, *rest):
    if number == 2:
        {}
    return step(job, number, *rest)
loop.forward_backward = forward_backward
"""


def launch(project, *names, code=0, at_step_2=None):
    variables = in_workers(project.folder, AT_STEP_2.format(at_step_2)) if at_step_2 else None
    return project.lowres("launch", *FLAGS, *(f"{name}.yaml" for name in names), code=code, variables=variables).stderr


def stop_at_step_2(project, *names, first="pass"):
    launch(project, *names, code=143, at_step_2=f"{first}; os.kill(os.getpid(), {signal.SIGTERM:d})")


def change_one_weight(model):
    tensors = load_file(model / "model.safetensors")
    tensors[sorted(tensors)[len(tensors) // 2]].view(-1)[0] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def trained(tmp_path_factory, assets):
    """A project with its own models and audio. `first` and `whole` have finished, and `second` has stopped."""
    project = self_contained(tmp_path_factory.mktemp("identity") / "project", assets)
    project.stage("first", data={"eval": "assets/eval.jsonl", "prompt": "Pitch?"})
    for name in ("second", "whole"):
        project.stage(name, init_from="runs/first", train=["llm"], data={"prompt": "Pitch?"})
    launch(project, "first", "whole")
    stop_at_step_2(project, "second")
    return project


@pytest.fixture
def copy(trained, tmp_path):
    return Project(shutil.copytree(trained.folder, tmp_path / "deeper" / "copy"), trained.assets)


def test_a_moved_project_resumes_generates_evaluates_and_exports(trained, copy):
    clip = trained.folder / "assets/0.wav"
    answer = trained.lowres("generate", "runs/first", clip, "--max-new-tokens=4").stdout
    away = trained.folder.rename(trained.folder.with_name("away"))
    try:
        assert copy.lowres("generate", "runs/first", "assets/0.wav", "--max-new-tokens=4").stdout == answer
        metrics = json.loads(copy.lowres("eval", "runs/first", "--json", "--set=eval.metrics=loss", *FLAGS).stdout)
        assert metrics["loss"] == pytest.approx(log_lines(copy.folder / "runs/first", "eval")[0]["metrics"]["loss"])
        copy.lowres("export", "runs/second", "exported")  # a checkpoint, which needs the first run too
        log = launch(copy, "first", "second")
    finally:
        away.rename(trained.folder)
    assert "first.yaml has finished already" in log
    assert "unlike in `init_from`" not in log
    assert log_lines(copy.folder / "runs/second", "cache")[-1]["encoded"] == 0
    torch.testing.assert_close(
        *(final_weights(copy.folder / "runs" / it) for it in ("second", "whole")), rtol=0, atol=0
    )


def test_replaced_base_weights_are_refused_and_an_edited_config_gets_a_warning(trained, copy):
    llm, original = copy.folder / "assets/llama", trained.folder / "assets/llama"
    hidden = original.rename(original.with_name("hidden"))
    try:
        (llm / "config.json").write_text((llm / "config.json").read_text() + "\n")
        assert "config or tokenizer files of `model.llm` have changed" in launch(copy, "first")
        with pytest.warns(UserWarning, match="config or tokenizer"):
            lowres.load(copy.folder / "runs/first")
        change_one_weight(llm)
        for name in ("first", "second"):
            assert "`model.llm`" in launch(copy, name, code=2)
        for command, *rest in (["generate", "assets/0.wav"], ["eval"], ["export", "exported"]):
            assert "have been replaced" in copy.lowres(command, "runs/first", *rest, code=2).stderr
        copy.stage("third", init_from="runs/first", model={"llm": str(llm), "encoder": "assets/whisper"})
        assert any(
            "unlike in `init_from`, `model.llm`" in it for it in copy.plan(copy.folder / "third.yaml", **FIXED).notes
        )
        shutil.rmtree(llm)
        with pytest.raises(LowresError, match=r"`model\.llm`.* is gone"):
            lowres.load(copy.folder / "runs/first")
    finally:
        hidden.rename(original)


def test_a_run_that_moved_alone_evaluates_on_its_own_data_and_finds_models_that_a_launch_has_seen(tmp_path, assets):
    project = self_contained(tmp_path / "project", assets)
    (project.folder / "runs").symlink_to(tmp_path)
    project.stage(data={"eval": "assets/ev*.jsonl"}, max_steps=1)
    launch(project, "stage")
    other = self_contained(tmp_path / "other", assets)
    other.folder.joinpath("project").symlink_to(other.folder)  # the same places, relative to the copy of the run
    shutil.copy(assets / "train.jsonl", other.folder / "assets/eval.jsonl")
    shutil.copytree(tmp_path / "stage", other.folder / "stage")
    metrics = json.loads(other.lowres("eval", "stage", "--json", "--set=eval.metrics=loss", *FLAGS).stdout)
    assert metrics["loss"] == pytest.approx(log_lines(tmp_path / "stage", "eval")[0]["metrics"]["loss"])

    moved = Project(project.folder.rename(tmp_path / "moved"), project.assets)
    shutil.copy(llm := moved.folder / "assets/llama/model.safetensors", llm.with_name("model.fp32.safetensors"))
    assert "finished already" in launch(moved, "stage")
    moved.lowres("export", "runs/stage", "exported")


def test_other_audio_of_the_same_name_and_length_is_other_data_and_the_same_audio_renamed_is_not(copy):
    clip, rows = copy.folder / "assets/5.wav", copy.folder / "assets/train.jsonl"
    clip = clip.rename(clip.with_name("renamed.wav"))
    rows.write_text(rows.read_text().replace('"5.wav"', '"renamed.wav"'))
    assert "finished already" in launch(copy, "first")
    rows.write_text(rows.read_text().replace('"renamed.wav"', '"5.wav"'))
    soundfile.write(clip.with_name("5.wav"), soundfile.read(clip)[0][::-1], 16_000)
    assert "the training data has changed" in launch(copy, "first", code=2)


def test_a_stage_is_not_finished_if_its_init_from_was_trained_again_to_other_weights(project):
    stages = [line_stage(project, "first"), line_stage(project, "second", init_from="runs/first")]

    def launch(*stages, optimizer="sgd", code=0):
        return project.lowres("launch", "--profile=cpu", *stages, *set_flags(optimizer=optimizer), code=code).stderr

    launch(*stages)
    shutil.rmtree(project.folder / "runs/first")
    assert "second.yaml has finished already" in launch(*stages), "the same weights came out"
    shutil.rmtree(project.folder / "runs/first")
    for given in (stages, stages[1:]):
        assert "`init_from` holds other weights" in launch(*given, optimizer="adamw", code=2)


def test_a_stage_finishes_though_its_init_from_is_deleted_meanwhile(project, tmp_path):
    project.lowres("launch", "--profile=cpu", line_stage(project, "first"))
    pause, stage = Pause(tmp_path), line_stage(project, init_from="runs/first")
    with Running(tmp_path, ["-m", "lowres", "launch", "--profile=cpu", stage], **pause.at(step=2)) as running:
        running.until(pause.reached)
        shutil.rmtree(tmp_path / "runs/first")
        pause.end()
        running.ends_with(0)


def test_a_moved_task_resumes_and_evaluates_with_its_own_code_and_weights(project):
    (old := project.folder / "old").mkdir()
    code = "from tests.support.mishaps import Line\nclass Mine(Line):\n    def __init__(self, start, notes): ...\n"
    (old / "mine.py").write_text(f"import sys\nsys.path.append({str(REPOSITORY)!r})\n{code}")
    for name in ("start.pt", "notes.txt"):
        (old / name).write_text("1")
    arguments = {"start": "./start.pt", "notes": "./notes.txt"}
    data = {"train": "points.txt", "eval": "points.txt"}
    line_stage(before := Project(old, project.assets), task="mine:Mine", task_args=arguments, data=data)
    before.lowres("launch", "--profile=cpu", "stage.yaml", code=143, variables=mishap("SIGTERM", step=2))
    after = Project(old.rename(old.with_name("new")), project.assets)
    assert "loss" in after.lowres("eval", "runs/stage", "--trust-remote-code").stdout
    assert "resumed" in after.lowres("launch", "--profile=cpu", "stage.yaml").stderr
    (after.folder / "start.pt").write_text("2")
    assert (
        "`task_args.start` have been replaced" in after.lowres("launch", "--profile=cpu", "stage.yaml", code=2).stderr
    )


def test_chmod_on_the_corpus_encodes_nothing_again(copy, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy.folder / "cache"))
    for name in ("first", "whole"):
        shutil.rmtree(copy.folder / "runs" / name)
    chmod = "[path.chmod(0o600) for path in pathlib.Path('assets').rglob('*.*')]"
    assert "encoded again" not in launch(copy, "first", "whole", at_step_2=chmod)
    assert log_lines(copy.folder / "runs/whole", "cache")[0]["encoded"] == 0
    assert len(list(locations.encoder_cache().rglob("*.safetensors"))) == 1


def test_clips_that_go_bad_or_are_mended_leave_a_run_its_own_rows(tmp_path, assets, monkeypatch):
    project = self_contained(tmp_path / "project", assets)
    folder = project.folder / "assets"
    for name in ("stopped", "whole"):
        project.stage(name, data={"bad_rows": "skip", "group_by_audio": True}, max_steps=8)
    mended = (folder / "0.wav").rename(folder / "hidden")
    stop_at_step_2(project, "whole")
    shutil.copytree(project.folder / "runs/whole", project.folder / "runs/stopped")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    spoil = """
import pathlib, soundfile
pathlib.Path("assets/1.wav").unlink(missing_ok=True)
pathlib.Path("assets/2.wav").write_bytes(b"")
soundfile.write("assets/3.wav", [float("nan")] * 16000, 16000, "FLOAT")
"""
    # For this run they go bad once they have been checked, which is what the other must match.
    project.lowres("launch", *FLAGS, "whole.yaml", variables=in_workers(project.folder, spoil))
    mended.rename(folder / "0.wav")
    shutil.rmtree(project.folder / "cache")
    assert "3 files that went bad after this run began" in launch(project, "stopped")
    runs = [RunFolder(project.folder / "runs" / name) for name in ("stopped", "whole")]
    torch.testing.assert_close(*(final_weights(run.path) for run in runs), rtol=0, atol=0)
    assert {json.loads(line)["row"] for line in runs[0].skipped.read_text().splitlines()} == {2, 3, 4}
    assert "finished already" in launch(project, "stopped")
    for number in range(4, 9):
        (folder / f"{number}.wav").unlink()
    assert "the training data has changed" in launch(project, "stopped", code=2), "a disk may be missing"


def test_a_clip_that_stops_the_run_costs_no_step_and_can_then_be_skipped(tmp_path, assets):
    project = self_contained(tmp_path / "project", assets)
    project.stage(max_steps=9)
    flags = [*FLAGS, *set_flags(devices=2, encoder_cache=False), "stage.yaml"]
    variables = in_workers(project.folder, AT_STEP_2.format("pathlib.Path('assets/1.wav').write_bytes(b'')"))
    assert "has gone bad" in project.lowres("launch", *flags, code=1, variables=variables).stderr
    last = log_lines(run := project.folder / "runs/stage")[-1]["step"]
    project.lowres("launch", *flags, "--set=data.bad_rows=skip")
    assert [line["step"] for line in log_lines(run, "resume")] == [last]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_the_check_finds_the_rows_whose_samples_cannot_be_computed_with(project, value):
    wave = tiny.tone(2)
    soundfile.write(project.folder / "loud.wav", wave * 2**31, 16_000, "FLOAT")  # scaled like integers, which trains
    wave[-100] = value
    soundfile.write(project.folder / "bad.wav", wave, 16_000, "FLOAT")
    clips = [("loud.wav", 0), ("bad.wav", 0), ("bad.wav", 1.5)]
    rows = [{"audio": name, "offset": offset, "duration": 0.5, "response": "low"} for name, offset in clips]
    stage = project.stage(data={"eval": str(tiny.write_rows(project.folder / "rows.jsonl", rows))})
    assert "1 row is unusable:\n    rows.jsonl:3: cannot read the audio (it has samples" in launch(
        project, stage.stem, code=2
    )
