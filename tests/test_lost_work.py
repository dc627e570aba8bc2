"""Training outlasts its terminal, its log and a full disk, and a launch leaves the user's files alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lowres.run.folder import RunFolder
from tests.support import tiny
from tests.support.mishaps import STEPS, Pause, assert_learnt_the_line, line_stage, mishap
from tests.support.project import FIXED, final_weights, log_lines, set_flags
from tests.support.running import full_disk


@pytest.mark.parametrize(
    ("through", "signals", "engine"),
    [
        ("pipe", [signal.SIGINT], "one"),
        ("terminal", [signal.SIGHUP, signal.SIGHUP], "ddp"),
        ("pipe", [signal.SIGINT, signal.SIGHUP], "one"),
    ],
    ids=["ctrl-c-with-tee", "closed-ssh", "ctrl-c-and-then-closed"],
)
def test_a_stop_saves_though_nothing_can_be_printed(launch, tmp_path, through, signals, engine):
    pause = Pause(tmp_path)
    with launch.in_background(pause.at(step=2), engine, through=through) as running:
        running.until(pause.reached)
        running.cut_output()
        for number in signals:
            running.launcher.send_signal(number)
            time.sleep(0.5)  # for the launcher to pass it on
        pause.end()
        running.ends_with(128 + signals[0])
    assert launch.saved() == [2]


def test_under_nohup_a_hang_up_changes_nothing(launch, tmp_path):
    pause, code = Pause(tmp_path), "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    (tmp_path / "sitecustomize.py").write_text(code)
    with launch.in_background(pause.at(step=2) | {"PYTHONPATH": str(tmp_path)}, through="terminal") as running:
        running.until(pause.reached)
        running.cut_output()
        running.launcher.send_signal(signal.SIGHUP)
        time.sleep(0.5)
        pause.end()
        running.ends_with(0)
    assert_learnt_the_line(launch.run.path)


def test_a_log_on_a_full_disk_does_not_end_the_run(launch):
    with launch.in_background(mishap("print"), through="/dev/full") as running:
        running.ends_with(0)
    assert_learnt_the_line(launch.run.path)


def test_a_reader_that_has_frozen_does_not_hold_up_the_run(launch, tmp_path):
    pause = Pause(tmp_path)
    with launch.in_background(pause.at(step=2, then="print"), through="pipe") as running:
        running.until(pause.reached)
        running.reader.send_signal(signal.SIGSTOP)
        pause.end()
        running.ends_with(0)
    assert_learnt_the_line(launch.run.path)


def test_output_says_where_some_was_lost(tmp_path):
    code = """
import resource, sys
from lowres.files.streams import never_failing
sys.stdout = never_failing(sys.stdout)
for word, limit in (("before", -1), ("lost", 0), ("after", -1)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    print(word)
"""
    with (log := tmp_path / "log").open("w") as file:
        subprocess.run([sys.executable, "-c", code], stdout=file, check=True)
    assert log.read_text() == "before\n\nnote: some output could not be written here\nafter\n"


@pytest.mark.parametrize("engine", ["one", "zero3"])
def test_the_final_save_waits_for_room_and_no_rank_is_taken_for_stuck(launch, tmp_path, engine):
    pause = Pause(tmp_path)
    variables = pause.at(step=2) | {"LOWRES_STALL_SECONDS": "4"}
    with launch.in_background(variables, engine, through="pipe") as running:
        running.until(pause.reached)
        with full_disk(running.family()):
            for folder in tmp_path.glob("tmp*/lowres-*"):  # as a cleaner of old temporary files would
                shutil.rmtree(folder)
            pause.end()
            running.until(lambda: "Waiting for room" in running.output)
            assert not launch.run.finished
        running.ends_with(0)
    assert launch.events("disk_full") == launch.saved() == [STEPS]
    assert_learnt_the_line(launch.run.path)


def test_a_stop_waits_for_room_for_longer_than_a_stall(launch, tmp_path):
    pause = Pause(tmp_path)
    with launch.in_background(pause.at(step=2) | {"LOWRES_STALL_SECONDS": "3"}, "ddp", through="pipe") as running:
        running.until(pause.reached)
        with full_disk(running.family()):
            running.launcher.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            pause.end()
            running.until(lambda: "Waiting for room" in running.output)
            time.sleep(5)
        running.ends_with(143)
    assert launch.saved() == [2]


@pytest.mark.parametrize(
    "name",
    [
        *("plan.json", "accelerate.yaml", "deepspeed.json", "metrics.jsonl", "skipped-rows.jsonl"),
        *("predictions/step-4.jsonl", "checkpoints/step-100/model.pt", "final/model.pt", "best/final/model.pt"),
    ],
)
def test_a_launch_refuses_to_write_over_the_users_file(launch, name):
    (path := launch.run.path / name).parent.mkdir(parents=True)
    path.write_text(text := '{"step": 1, "mine": true}\n')
    for flags in ([], ["--restart"]) if name == "metrics.jsonl" else ([],):
        assert "lowres did not make" in launch(None, "zero2", flags=flags, code=2)
    assert [it for it in launch.run.path.rglob("*") if it.is_file()] == [path]
    assert path.read_text() == text


def test_the_users_other_files_stay_through_a_launch_a_restart_and_a_dump(launch, project):
    names = ["deepspeed.json", "predictions/mine.jsonl", "checkpoints/mine.pt", "tensorboard/notes.txt", "report.html"]
    for name in names:
        (path := launch.run.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine\n")
    dump = ["--dry-run", "--dump", launch.run.path]
    assert "lowres did not make" in launch(None, "zero2", flags=dump, code=2)
    launch()
    launch(flags=["--restart"])
    assert "lowres did not make" in project.lowres("report", launch.run.path, code=2).stderr
    assert [(launch.run.path / name).read_text() for name in names] == ["mine\n"] * len(names)
    assert_learnt_the_line(launch.run.set_aside / "1")
    assert_learnt_the_line(launch.run.path)


def test_each_evaluation_set_gets_its_own_predictions(project):
    project.lowres("launch", "--profile", "cpu", project.stage(max_steps=1), *set_flags(**FIXED))
    (folder := project.folder / "runs/stage/predictions").mkdir()
    (folder / "dev.jsonl").write_text("mine\n")
    (project.folder / "noisy").mkdir()
    for name in ("test.clean.jsonl", "test.other.jsonl", "noisy/test.other.jsonl", "dev.jsonl", "test.clean.jsonl"):
        tiny.write_rows(project.folder / name, [{"audio": str(project.assets / "0.wav"), "response": name}])
        quick = ["--set=data.max_tokens=40", "--set=eval.metrics=wer", *set_flags(**FIXED)]
        project.lowres("eval", "runs/stage", "--data", name, *quick)
    assert (folder / "dev.jsonl").read_text() == "mine\n"
    assert {
        path.stem: json.loads(path.read_text())["reference"] for path in folder.iterdir() if path.stem != "dev"
    } == {
        "test.clean": "test.clean.jsonl",
        "test.other": "test.other.jsonl",
        "noisy-test.other": "noisy/test.other.jsonl",
        f"{project.folder.name}-dev": "dev.jsonl",
    }


@pytest.mark.parametrize("again", [[], ["--restart"]], ids=["without-the-flag", "same-command"])
def test_an_interrupted_restart_of_two_stages_goes_on(project, again):
    def launch(*flags, rate, code=0, variables=None):
        first = line_stage(project, "first", learning_rate=rate)
        stages = [first, line_stage(project, "second", init_from="runs/first")]
        arguments = ["launch", "--profile", "cpu", *stages, *set_flags(optimizer="sgd"), *flags]
        project.lowres(*arguments, code=code, variables=variables)

    first, second = (RunFolder(project.folder / "runs" / name) for name in ("first", "second"))
    launch(rate=0.1)
    launch("--restart", rate=0.5, code=143, variables=mishap("SIGTERM", step=2))
    launch(*again, rate=0.5)
    assert [line["step"] for line in log_lines(first.path, "resume")] == [2]
    assert_learnt_the_line(first.path)
    assert_learnt_the_line(second.path, 2 * STEPS)
    assert [path.name for run in (first, second) for path in run.set_aside.iterdir()] == ["1", "1"]
    if again:  # once it has finished, the same command starts over
        launch(*again, rate=0.5)
        assert not log_lines(first.path, "resume")


def test_a_restart_starts_over_again_if_the_tasks_code_was_edited(launch, project):
    (code := project.folder / "mine.py").write_text("from tests.support.mishaps import Line\n")
    options = {"stage": {"task": "mine:Line"}, "flags": ["--restart"]}
    variables = {"PYTHONPATH": os.pathsep.join(sys.path)}
    launch(variables | mishap("SIGTERM", step=2), code=143, **options)
    code.write_text(code.read_text() + "# edited\n")
    launch(variables, **options)
    assert not launch.events("resume")
    assert final_weights(launch.run.path)
