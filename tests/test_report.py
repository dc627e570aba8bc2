"""Seeing a run: the report, and the trackers."""

import base64
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lowres.report.history import read_histories
from lowres.report.page import render
from lowres.run.folder import RunFolder
from lowres.train.trackers import Trackers
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import REPOSITORY, Project, log_lines

HOSTILE = '<script>alert("&")</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.charts = set(), [], "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        values = dict(attributes)
        self.links += [values[name] for name in ("src", "href") if name in values]
        if tag == "img":
            self.charts[values["alt"]] = ElementTree.fromstring(base64.b64decode(values["src"].partition(",")[2]))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("report"), assets)
    tiny.write_rows(
        project.folder / "eval.jsonl", [{"audio": str(assets / "0.wav"), "prompt": "?", "response": HOSTILE}]
    )
    evaluated = {"data": {"eval": "eval.jsonl", "max_tokens": 60}, "eval": {"steps": 2, "metrics": ["loss", "wer"]}}
    second = project.stage("second", init_from="runs/$first<b>$", trackers=["tensorboard", "wandb"], **evaluated)
    plans = project.plans(project.stage("$first<b>$"), second)
    wandb = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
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
        "Memory",
        "Clip",
    ]
    assert "$first<b>$" in "".join(page.charts["Memory of a device: planned and measured tensors"].itertext())
    for plan in plans:
        assert f"{log_lines(plan.run.path)[-1]['loss']:.4g}" in page.text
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


def test_trackers_get_the_logs_numbers_and_are_off_by_default(runs):
    first, second = (plan.run for plan in runs[1])
    board = EventAccumulator(str(second.tensorboard)).Reload()
    assert [it.value for it in board.Scalars("train/loss")] == pytest.approx(
        [it["loss"] for it in log_lines(second.path)]
    )
    assert [it.step for it in board.Scalars("eval/wer")] == [2, 4]
    (logged,) = second.path.glob("wandb/offline-run-*/*.wandb")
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
