"""Checkpoints and unfinished runs in every command, `--extend`, and `eval.patience`."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

import lowres
from lowres.run.folder import RunFolder
from tests.support import tiny
from tests.support.mishaps import POINTS, STEPS, assert_learnt_the_line, line_stage, mishap
from tests.support.project import FIXED, Project, final_weights, log_lines, self_contained, set_flags
from tests.support.running import Running
from tests.support.selection import slow

FLAGS = ["--profile", "cpu", *set_flags(**FIXED)]


def assert_same_weights(one, other):
    torch.testing.assert_close(final_weights(one), final_weights(other), rtol=0, atol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    """`short` ends with the weights that `long` has at step 2, and `unfinished` is `long` as it was then.

    Their checkpoints hold no projector, so that has to come from `init_from`.
    """
    project = Project(tmp_path_factory.mktemp("saved"), assets)
    data = {"eval": str(assets / "eval.jsonl"), "prompt": "Pitch?", "max_tokens": 40}
    later = {"init_from": "runs/first", "train": ["llm"], "schedule": "constant", "data": data}
    stages = [project.stage("first"), project.stage("short", **later, max_steps=2)]
    project.lowres("launch", *FLAGS, *stages, project.stage("long", **later, save_steps=2))
    unfinished = shutil.copytree(project.folder / "runs/long", project.folder / "runs/unfinished")
    shutil.rmtree(unfinished / "final")
    (unfinished / "checkpoints/step-4/tensors-0.safetensors").write_bytes(b"")
    return project


@pytest.mark.parametrize("path", ["runs/long/checkpoints/step-2", "runs/unfinished"])
def test_saved_weights_work_wherever_a_finished_run_does(runs, tmp_path, path):
    clip, short = runs.assets / "0.wav", runs.folder / "runs/short"
    evaluated = runs.lowres("eval", path, "--json", *FLAGS)
    assert json.loads(evaluated.stdout)["loss"] == pytest.approx(log_lines(short, "eval")[0]["metrics"]["loss"])
    assert "predictions/eval.step-2.jsonl" in evaluated.stderr
    assert ("newest checkpoint is used: step 2" in evaluated.stderr) == (path == "runs/unfinished")
    answer = runs.lowres("generate", path, clip, "--max-new-tokens=5").stdout
    with warnings.catch_warnings(action="ignore"):
        answers = {lowres.load(it).generate(clip, max_new_tokens=5) for it in (short, runs.folder / path)}
    assert {"\\n".join(it.splitlines()) + "\n" for it in answers} == {answer}
    runs.lowres("export", path, tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/weights.safetensors"), final_weights(short), rtol=0, atol=0)
    for name, start in (("from-saved", path), ("from-final", "runs/short")):
        stage = runs.stage(name, init_from=start, train=["projector"], max_steps=1, output_dir=str(tmp_path / name))
        runs.lowres("launch", *FLAGS, stage)
    assert_same_weights(tmp_path / "from-saved", tmp_path / "from-final")


def test_a_checkpoint_that_is_gone_is_named_with_those_that_are_there(runs):
    error = runs.lowres("export", "runs/long/checkpoints/step-1", "unused", code=2).stderr
    assert "there is no checkpoint" in error
    assert "step-4, step-2" in error


@pytest.mark.parametrize("start", ["runs/first", slow("runs/first/checkpoints/step-1"), "runs/first/best"])
def test_a_stage_keeps_to_the_weights_it_began_from_while_their_run_goes_on(launch, project, start):
    first = ["launch", "--profile=cpu", line_stage(project, "first", eval={"steps": 1}), *set_flags(optimizer="sgd")]
    project.lowres(*first, code=1, variables=mishap("SIGKILL", step=2))
    launch(mishap("SIGTERM", step=2), stage={"init_from": start}, code=143)
    project.lowres(
        *first,
        *[project.folder / "stage.yaml"] * (start == "runs/first"),
        variables=mishap("SIGTERM", step=4),
        code=143,
    )
    project.lowres(*first)
    assert "began from step 1 of `init_from`" in launch(stage={"init_from": start})
    assert_learnt_the_line(launch.run.path, 1 + STEPS)
    assert "finished already" in launch(stage={"init_from": start})
    project.lowres(*first, "--restart", "--set=learning_rate=0.1", "--set=max_steps=2")
    assert "`init_from` holds other weights" in launch(stage={"init_from": start}, code=2)


def test_a_run_is_evaluated_while_it_trains_and_replaces_its_checkpoints(launch, project):
    stage = {"max_steps": 10**6, "save_steps": 1, "learning_rate": 1e-6}
    with launch.in_background({}, "one", stage) as running:
        running.until(launch.saved)
        assert "loss" in project.lowres("eval", launch.run.path, "--trust-remote-code").stdout
        assert running.launcher.poll() is None


def test_an_extended_run_equals_the_longer_run(launch, project):
    def train(epochs, *flags, engine="one", variables=None, code=0, **stage):
        stage |= {
            "epochs": epochs,
            "max_steps": None,
            "batch_size": 3,
            "learning_rate": stage.get("learning_rate", 0.1),
        }
        return launch(variables, engine, stage, flags, optimizer="adamw", code=code)

    train(4, output_dir="longer")
    train(1)
    shorter = final_weights(launch.run.path)
    assert "pass --extend" in train(2, code=2)
    assert "--extend" not in train(2, learning_rate=0.2, code=2)
    train(2, "--extend", variables=mishap("SIGTERM", step=4), code=143)
    assert "pass --extend" in train(4, code=2), "a stopped run too"
    train(4, "--extend", engine="zero2")
    torch.testing.assert_close(final_weights(launch.run.path), final_weights(project.folder / "longer"))
    assert [line["step"] for line in log_lines(launch.run.path)] == list(range(1, 13))
    assert final_weights(launch.run.set_aside / "1")["weight"].equal(shorter["weight"])
    assert "finished already" in train(4, "--extend")
    assert "can only make a run longer" in train(3, "--extend", code=2)
    shutil.rmtree(launch.run.checkpoints)
    assert "make it the `init_from`" in train(5, "--extend", code=2)
    assert launch.run.finished


def test_an_extended_schedule_is_the_longer_runs_from_there_on_in_a_pasted_command_too(launch, project):
    launch(stage={"schedule": "linear", "max_steps": 2})
    longer = line_stage(project, schedule="linear")
    plan = json.loads(project.lowres("launch", "--profile=cpu", longer, "--extend", "--dry-run", "--json").stdout)
    (pasted := project.folder / "plan.json").write_text(json.dumps(plan))
    with Running(project.folder, ["-m", "lowres.train.worker", pasted]) as running:
        running.ends_with(0)
    assert [line["learning_rate"] for line in log_lines(launch.run.path)] == [0.5, 0.25, 0.25, 0.125]
    script = project.lowres("launch", "--profile=cpu", longer, "--set=max_steps=9", "--extend", "--slurm").stdout
    assert " --extend " in script


def slope_after(updates, rate):
    return 2 * (1 - (1 - rate * 2 * sum(x * x for x in POINTS) / len(POINTS)) ** updates)


@pytest.mark.parametrize("engine", ["one", slow("zero3")])
def test_patience_stops_early_through_a_resume_and_finishes_on_the_best_weights(launch, engine):
    def train(patience, *flags, variables=None, code=0):
        # At this rate each step overshoots further, so the first evaluation is the best.
        stage = {"learning_rate": 2.6, "max_steps": 20, "eval": {"steps": 2, "patience": patience}}
        return launch(variables, engine, stage, flags, code=code)

    train(3, variables=mishap("SIGTERM", step=5), code=143)
    train(3, variables=mishap("SIGKILL", "metrics", step=6), code=1)
    train(3)
    assert (launch.events("eval"), launch.events("early_stop")) == ([2, 4, 6, 8], [8])
    assert final_weights(launch.run.path)["weight"].flatten().tolist() == pytest.approx([slope_after(2, 2.6)] * 4, 1e-4)
    assert_same_weights(launch.run.path, launch.run.best.path)
    if engine == "one":
        assert "raise it to --extend" in train(4)
        assert "raise it to --extend" in train(3, "--extend", "--set=max_steps=30")
        train(4, "--extend")
        assert launch.events("early_stop") == [8, 10]


def test_patience_leaves_a_run_that_improves_alone_and_needs_evaluations(launch):
    assert "set `eval.steps`, and `data.eval`" in launch(stage={"eval": {"patience": 1}}, code=2)
    launch(stage={"eval": {"steps": 1, "patience": 1}})
    assert_learnt_the_line(launch.run.path)


def test_the_best_weights_outlast_a_bad_evaluation_clip_and_are_set_aside_for_other_rows(tmp_path, assets):
    project = self_contained(tmp_path / "project", assets)
    clips = [shutil.copy(assets / f"{number}.wav", project.folder / f"dev-{number}.wav") for number in range(3)]
    tiny.write_rows(
        project.folder / "dev.jsonl", [{"audio": it.name, "prompt": "", "response": "ZQXJKVBZQX"} for it in clips]
    )
    changes = {"schedule": "constant", "learning_rate": 0.03, "eval": {"steps": 1}}
    stage = project.stage(data={"eval": "dev.jsonl", "bad_rows": "skip"}, **changes)
    run = RunFolder(project.folder / "runs/stage")

    def best_step_after(steps):
        project.lowres("launch", *FLAGS, stage, "--extend", f"--set=max_steps={steps}")
        return json.loads((run.best.final / "best.json").read_text())["step"]

    assert (best := best_step_after(6)) < 6, "it gets worse, on answers that it is never taught"
    clips[0].write_bytes(b"")
    assert best_step_after(7) == best
    shutil.copy(assets / "5.wav", clips[0])
    shutil.copy(assets / "6.wav", clips[1])
    assert best_step_after(8) == 8
    assert RunFolder(project.folder / log_lines(run.path, "best")[0]["set_aside"]).read_record().learnt["step"] == best
