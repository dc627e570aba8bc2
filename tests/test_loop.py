"""The loop in this process, with a task that has nothing to do with audio."""

import math
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch

from lowres.data import index
from lowres.engines.selection import join
from lowres.errors import LowresError
from lowres.plan.plan import PlannedData
from lowres.train.loop import train
from lowres.train.reporting import Reporter
from lowres.train.schedule import learning_rate
from tests.support.project import log_lines


@dataclass
class Points:
    x: torch.Tensor

    def to(self, device):
        return Points(self.x.to(device))


class FitSlope:
    """Learns y = 2x. `factors` multiplies the loss of each step."""

    def __init__(self, factors):
        self.factors = iter(factors)

    def sizes(self, example):
        return (1,)

    def count_targets(self, example):
        return 1

    def collate(self, examples, settings):
        return Points(torch.tensor([[example["x"]] for example in examples]))

    def loss(self, model, batch):
        return (model(batch.x).float() - 2 * batch.x).square().sum() * next(self.factors, 1)


@pytest.fixture
def fit(project):
    from accelerate.state import AcceleratorState

    def fit(dtype, factors=()):
        plan = project.plan(project.stage(max_steps=30, schedule="constant"), dtype=dtype, optimizer="sgd")
        data = PlannedData(index=str(index.store(pa.table({"x": [-1.0, 1.0]}))), examples=2)
        plan = plan.model_copy(update={"train_data": data, "budget": None, "packing": False})
        model = torch.nn.Linear(1, 1, bias=False)
        engine = join(plan)
        engine.start(model, {model.weight: torch.zeros(1, 1)}, weight_decay=0, max_grad_norm=0)
        with Reporter(project.folder / "metrics.jsonl", plan.steps) as reporter:
            train(FitSlope(factors), engine, plan, reporter)
        return model.weight.item()

    yield fit
    AcceleratorState._reset_state(True)


def test_any_task_trains(fit, project, capsys):
    assert fit("fp32") == pytest.approx(2 * (1 - 0.8**30))
    lines = log_lines(project.folder)
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert lines[0].keys() >= {"loss", "grad_norm", "learning_rate", "examples", "seconds"}
    assert "step 30/30  loss 0.0000" in capsys.readouterr().out


def test_loss_scaling_saves_gradients_too_small_for_fp16(fit, project):
    fit("fp16", [1e-9])
    assert log_lines(project.folder)[0]["grad_norm"] == pytest.approx(4e-9, rel=0.01)


def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(fit, project):
    # The gradient of 20 overflows at a scale of 4096, and fits at 2048.
    assert fit("fp16", [5, 5]) == pytest.approx(2, abs=0.01)
    assert [line["step"] for line in log_lines(project.folder, "overflow")] == [1]
    first, second = log_lines(project.folder)[:2]
    assert (first["grad_norm"], second["grad_norm"], second["loss"]) == (None, 20, 20)


@pytest.mark.parametrize(("dtype", "problem"), [("fp32", "not finite at step 3"), ("fp16", "up to step 12")])
def test_a_lasting_nan_stops_the_run(fit, dtype, problem):
    with pytest.raises(LowresError, match=problem) as caught:
        fit(dtype, [1, 1] + [math.nan] * 28)
    assert caught.value.exit_code == 1


@pytest.mark.parametrize(
    ("schedule", "rest"), [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25]), ("constant", [1, 1, 1])]
)
def test_schedules_warm_up_and_waste_no_step(project, schedule, rest):
    stage = project.plan(project.stage(schedule=schedule, warmup_steps=2, learning_rate=1)).stage
    assert [learning_rate(stage, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *rest])
