"""Seeing a run: the report, and the trackers."""

import hashlib
import json
import os
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lowres.files.stamps import digest
from lowres.report.history import read_histories
from lowres.report.page import render
from lowres.report.summary import Curve
from lowres.run import metrics_log
from lowres.run.folder import RunFolder
from lowres.train.trackers import Trackers
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import REPOSITORY, Project, log_lines
from tests.support.report_page import Page

HOSTILE = '<script>alert("&")</script>'


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("report"), assets)
    tiny.write_rows(
        project.folder / "eval.jsonl", [{"audio": str(assets / "0.wav"), "prompt": "?", "response": HOSTILE}]
    )
    evaluated = {"data": {"eval": "eval.jsonl", "max_tokens": 60}, "eval": {"steps": 2, "metrics": ["loss", "wer"]}}
    second = project.stage("second", init_from="runs/$first<b>$", trackers=["tensorboard", "wandb"], **evaluated)
    plans = project.plans(project.stage("$first<b>$"), second)
    wandb = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_RUN_ID": "mine"}
    wandb |= {f"WANDB_{name}_DIR": str(project.folder / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    output = launch_together(plans, wandb)
    assert plans[1].run.finished, output
    return project, plans


def test_the_report_is_one_file_about_all_the_stages(runs):
    project, plans = runs
    assert project.lowres("report", "runs/second").stdout == "runs/second/report.html\n"
    page = Page((plans[1].run.path / "report.html").read_text())
    assert HOSTILE in page.text
    assert not {"script", "b", "link"} & page.tags
    assert all(link.startswith(("data:image/svg+xml", "#")) for link in page.links)
    assert [title.split()[0] for title in page.charts] == [
        "Training",
        "Evaluation:",
        "Evaluation:",
        "Examples",
        "Clip",
        "Memory",
    ]
    assert "$first<b>$" in "".join(page.charts["Memory of a device: planned and measured tensors"].itertext())
    for plan in plans:
        assert f"{log_lines(plan.run.path)[-1]['loss']:.4g}" in page.text
    assert all(words in page.text for words in ("Worst rows (step 4, last)", "0.wav · eval.jsonl:1", "of 1 answer cut"))
    assert "from $first<b>$, step 4" in page.text
    assert "Comparison" not in page.text
    assert "no run here" in project.lowres("report", "runs", code=2).stderr


def test_runs_that_were_moved_and_killed_are_reported(runs, tmp_path):
    moved = shutil.copytree(runs[0].folder / "runs", tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))
    shutil.rmtree(moved / "second/final")
    plan = json.loads((moved / "second/plan.json").read_text())
    plan["train_data"]["index"] = str(tmp_path / "gone")
    (moved / "second/plan.json").write_text(json.dumps(plan))
    step = {"step": 1, "loss": None, "grad_norm": None, "learning_rate": 0.1, "examples": 5, "seconds": 0.5}
    (moved / "second/metrics.jsonl").write_text(f'{json.dumps(step)}\n{{"event": "oom", "step": 2}}\n{{"step": 2, "lo')
    stages = read_histories([RunFolder(moved / "second")], pytest.fail)
    assert [stage.run.path.parent for stage in stages] == [moved, moved]
    text = Page(render(stages)).text
    assert all(words in text for words in ("unfinished", "1 of 4", "oom", "index is not on this machine"))


def test_a_run_of_the_first_format_is_reported():
    (plan,) = (REPOSITORY / "tests/fixtures/v1").rglob("plan.json")
    assert "Training loss" in Page(render(read_histories([RunFolder(plan.parent)], print))).charts


def test_a_long_log_is_reported_and_rewound_in_little_memory(tmp_path):
    run, steps = RunFolder(shutil.copytree(REPOSITORY / "tests/fixtures/v1/run", tmp_path / "run")), 10_000
    with run.metrics.open("w") as file:
        for step in range(1, steps + 1):
            file.write(metrics_log.as_line({"step": step, "loss": 2.0 * step, "examples": 4, "seconds": 0.5}))
            file.write(metrics_log.as_line({"event": "eval", "step": step, "metrics": {"wer": 0.5}}))
            file.write(metrics_log.as_line({"event": "overflow", "step": step}))
    tracemalloc.start()
    try:
        (stage,) = read_histories([run], print)
        metrics_log.rewind(run.metrics, 10)
        evaluations = sum(1 for _ in metrics_log.events(run.metrics, "eval"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 700_000  # the log itself has 2 MB
    assert (evaluations, len(log_lines(run.path))) == (steps, 10)
    at, loss = stage.log.loss.points().T
    assert 200 <= len(at) <= 400
    assert at[0] < 50 < steps - 50 < at[-1]
    assert loss == pytest.approx(2 * at)
    text = Page(render([stage])).text
    assert all(words in text for words in ("10,000 of", "1:23:20", "8.0", "wer 50.00%", "9800 earlier events"))


def test_a_short_curve_is_exact_and_a_repeated_step_has_its_later_value():
    curve = Curve()
    for step, value in [(1000, 3.0), (2000, 9.0), (1000, 4.0), (3000, None)]:
        curve.add(step, value)
    assert curve.points().tolist() == [[1000, 4.0], [2000, 9.0]]


def test_trackers_get_the_logs_numbers_and_are_off_by_default(runs):
    first, second = (plan.run for plan in runs[1])
    board = EventAccumulator(str(second.tensorboard)).Reload()
    assert [it.value for it in board.Scalars("train/loss")] == pytest.approx(
        [it["loss"] for it in log_lines(second.path)]
    )
    assert [it.step for it in board.Scalars("eval/wer")] == [2, 4]
    (logged,) = second.path.glob("wandb/offline-run-*/*.wandb")
    assert logged.name == "run-mine.wandb"
    assert all(name in logged.read_bytes() for name in (b"train/loss", b"eval/wer"))
    assert not first.tensorboard.exists()
    assert not (first.path / "wandb").exists()


def test_a_tracker_that_fails_costs_only_itself(project, capsys):
    from accelerate import PartialState
    from accelerate.state import AcceleratorState

    plan = project.plan(project.stage(trackers="tensorboard"))
    plan.run.path.mkdir(parents=True)
    plan.run.tensorboard.touch()
    PartialState(cpu=True)
    (trackers := Trackers()).start(plan, 0)
    trackers.log(1, {"loss": 1.0})
    AcceleratorState._reset_state(True)
    assert capsys.readouterr().out.count("tensorboard failed, so training goes on") == 1


@pytest.fixture
def wandb(runs, tmp_path, monkeypatch):
    """A stand-in for W&B's server, which offline mode lacks. Like the real one, it drops steps that go backwards."""
    steps, arguments = {}, []

    class Tracker:
        def __init__(self, project, **options):
            arguments.append(options)
            name = options.get("id") or os.environ.get("WANDB_RUN_ID", "forked")
            self.steps = steps.setdefault(name, [])
            self.run = SimpleNamespace(id=name, step=max(self.steps, default=-1) + 1, settings=SimpleNamespace(mode=""))

        def start(self):
            pass

        def log(self, values, step):
            self.steps += [step] * (step >= self.run.step)

    def train(name, first, last, *, on=True, **learnt):
        plan = runs[1][1]
        stage = plan.stage.changed(output_dir=str(tmp_path / name), trackers=["wandb"] * on)
        plan = plan.changed(stage=stage, record=plan.record.changed(learnt=plan.record.learnt | learnt))
        plan.run.path.mkdir(exist_ok=True)
        (trackers := Trackers()).start(plan, first - 1)
        for step in range(first, last + 1):
            trackers.log(step, {"loss": 1.0})

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "accelerate.tracking", SimpleNamespace(WandBTracker=Tracker, TensorBoardTracker=0))
    return SimpleNamespace(train=train, steps=steps, arguments=arguments)


def test_wandb_gets_a_new_id_at_step_0_and_the_same_on_a_resume(wandb, tmp_path):
    wandb.train("a", 1, 2)
    shutil.rmtree(tmp_path / "a")
    wandb.train("a", 1, 3)
    wandb.train("a", 1, 2)  # restarted, or killed before its first checkpoint
    (tmp_path / "a").rename(tmp_path / "moved")
    wandb.train("moved", 3, 4, max_steps=99)
    wandb.train("moved", 1, 1, on=False)
    wandb.train("moved", 2, 3)
    assert list(wandb.steps.values()) == [[1, 2], [1, 2, 3], [1, 2, 3, 4], [2, 3]]


def test_stages_that_share_a_wandb_run_lose_no_step(wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    wandb.train("a", 1, 3)
    wandb.train("b", 1, 2)
    monkeypatch.delenv("WANDB_RUN_ID")
    wandb.train("b", 2, 4)  # step 2 is trained again
    assert wandb.steps == {"mine": [1, 2, 3, 4, 5, 6, 7]}
    assert "step N is logged as N + 3" in capsys.readouterr().out


def test_no_argument_overrides_wandbs_variables(wandb, monkeypatch):
    for name, passed in {"RESUME": "dir id name", "DIR": "id name", "FORK_FROM": "name"}.items():
        monkeypatch.setenv(f"WANDB_{name}", "set")
        wandb.train("a", 1, 1)
        assert sorted(wandb.arguments[-1]) == ["config", *passed.split()]


def test_a_run_of_an_earlier_release_keeps_its_wandb_id(wandb, runs, tmp_path):
    for folder, name in {"run-20260102_000000-last": "last", "offline-run-20260101_000000-old": "old"}.items():
        (folder := tmp_path / "moved/wandb" / folder).mkdir(parents=True)
        (folder / f"run-{name}.wandb").touch()
    wandb.train("moved", 3, 3)
    wandb.train("cleaned", 3, 3)
    shutil.copytree(REPOSITORY / "tests/fixtures/wandb-v1", tmp_path / "stored/wandb")
    wandb.train("stored", 3, 3)
    released = hashlib.sha256(json.dumps(runs[1][1].record.learnt, sort_keys=True).encode()).hexdigest()[:16]
    derived = digest([str(tmp_path / "cleaned"), released, 0])[:16]
    assert wandb.steps == {"last": [3], derived: [3], "mine": [13]}


def test_a_wandb_id_that_cannot_be_stored_costs_only_the_tracker(wandb, tmp_path, capsys):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/wandb").touch()
    wandb.train("a", 1, 2)
    assert capsys.readouterr().out.count("wandb failed, so training goes on") == 1
