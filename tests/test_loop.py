"""The loop in this process, with a task that has nothing to do with audio."""

import math
import resource
import shutil
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch
from pyarrow import feather
from safetensors.torch import load_file

from lowres.data import index
from lowres.data.batching import Limits
from lowres.device.meters import CpuMeter
from lowres.engines.registry import create_engine
from lowres.errors import LowresError
from lowres.plan.plan import PlannedData
from lowres.run import metrics_log
from lowres.run.checkpoints import Progress, latest_state, newest_first
from lowres.run.folder import RunFolder
from lowres.tasks.protocol import TaskOptions
from lowres.train.best_weights import save_final
from lowres.train.checkpoints import find_checkpoint, restore_optimizer
from lowres.train.control import Control
from lowres.train.job import Job
from lowres.train.loop import Saver, train
from lowres.train.memory_warnings import fragmentation_warning
from lowres.train.probe import probe
from lowres.train.reporting import Reporter
from lowres.train.step import learning_rate
from tests.support.project import log_lines


@dataclass
class Points:
    x: torch.Tensor

    def to(self, device):
        return Points(self.x.to(device))


class FitSlope:
    """Learns y = 2x. `factors` multiplies the loss of each step."""

    options = TaskOptions()

    def __init__(self, factors):
        self.factors = iter(factors)

    def sizes(self, example):
        return (1,)

    def describe(self, example):
        return f"x = {example['x']}"

    def stored_tensors(self, model):
        return {"weight": model.weight}

    def collate(self, examples, settings):
        return Points(torch.tensor([[example["x"]] for example in examples]))

    def loss(self, model, batch):
        return (model(batch.x).float() - 2 * batch.x).square().sum() * next(self.factors, 1)


@pytest.fixture
def fit(project):
    from accelerate.state import AcceleratorState

    def fit(dtype, factors=(), task=None, optimizer="sgd", final=False, **stage):
        stage = project.stage(**{"max_steps": 30, "schedule": "constant"} | stage)
        plan = project.plan(stage, dtype=dtype, optimizer=optimizer, packing=False, micro_batch_size=2)
        feather.write_feather(
            pa.table({"x": [-1.0, 1.0], "targets": [1, 1]}), project.folder / "points.arrow", "uncompressed"
        )
        data = PlannedData(
            index=str(index.store([index.IndexPart(str(project.folder / "points.arrow"), "")])), examples=2
        )
        plan = plan.model_copy(update={"train_data": data})
        engine = create_engine(plan)
        meter = CpuMeter(cap=2**30)
        model = torch.nn.Linear(1, 1, bias=False)
        # For a quantized model, that would copy every frozen weight.
        model.register_state_dict_pre_hook(lambda *_: pytest.fail("state_dict() was called"))
        saved, warnings = find_checkpoint(plan, engine)
        start = saved.tensor("weight") if saved else torch.zeros(1, 1)
        engine.start(model, {model.weight: start}, stage=plan.stage)
        with Reporter(project.folder / "metrics.jsonl", plan.steps) as reporter, meter.watching():
            trained = {"weight": model.weight}
            job = Job(
                plan, task or FitSlope(factors), engine, trained, meter, reporter, Control(), Limits(2, None), model
            )
            if hasattr(task, "dummy_batch"):
                probe(job)
            if saved:
                restore_optimizer(job, saved)
            print(*warnings)
            progress = saved.state.progress if saved else Progress()
            progress = train(job, progress, Saver(job, progress))
            if final:
                save_final(job, progress.step)
        return model.weight.item()

    yield fit
    AcceleratorState._reset_state(True)


def test_any_task_trains(fit, project, capsys):
    run_of(project).path.mkdir(parents=True)
    assert fit("fp32", final=True) == load_file(run_of(project).weights)["weight"] == pytest.approx(2 * (1 - 0.8**30))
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
def test_a_lasting_nan_stops_the_run_and_names_the_rows(fit, project, dtype, problem):
    with pytest.raises(LowresError, match=f"{problem}(.|\n)*x = -1.0") as caught:
        fit(dtype, [1, 1] + [math.nan] * 28, save_steps=1)
    assert caught.value.exit_code == 1
    assert sorted(log_lines(project.folder, "diverged")[0]["rows"]) == ["x = -1.0", "x = 1.0"]
    assert load_file(newest_first(run_of(project))[0].tensor_files[0])["weight/weight"].item() == pytest.approx(
        0.72, abs=1e-3
    )


def test_a_part_that_gets_no_gradient_is_found_before_step_1(fit):
    class Detached(FitSlope):
        def dummy_batch(self, sizes, count, settings):
            return Points(torch.ones(count, 1))

        def loss(self, model, batch):
            return model(batch.x).detach().requires_grad_().sum()

    with pytest.raises(LowresError, match="no gradient reaches weight"):
        fit("fp32", task=Detached(()))


def run_of(project):
    return RunFolder(project.folder / "runs" / "stage")


def saved_steps(project):
    return [checkpoint.step for checkpoint in newest_first(run_of(project))]


def test_checkpoints_rotate_and_come_on_a_timer(fit, project):
    fit("fp32", save_steps=7)
    assert saved_steps(project) == [30, 28]
    shutil.rmtree(run_of(project).checkpoints)
    fit("fp32", save_minutes=1e-9)
    assert saved_steps(project) == [30, 29]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "state.json").write_text("{"),
        lambda folder: (folder / "tensors-0.safetensors").unlink(),
        lambda folder: (path := folder / "tensors-0.safetensors").write_bytes(path.read_bytes()[:-1] + b"\x01"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(fit, project, capsys, damage):
    undisturbed = fit("fp32", optimizer="adamw", save_steps=10)
    damage(run_of(project).checkpoints / "step-30")
    assert fit("fp32", optimizer="adamw", save_steps=10) == undisturbed
    assert [line["step"] for line in log_lines(project.folder, "resume")] == [20]
    assert "step-30.damaged" in capsys.readouterr().out
    assert saved_steps(project) == [30, 20]


def test_the_loss_scale_and_the_count_of_overflows_are_resumed(fit, project):
    fit("fp16", [5, 5], save_steps=15)
    expected = latest_state(run_of(project))
    assert (expected.counters.loss_scale, expected.progress.overflows) == (2048, 1)
    shutil.rmtree(run_of(project).checkpoints / "step-30")
    fit("fp16", save_steps=15)
    assert latest_state(run_of(project)) == expected


def test_a_full_disk_costs_neither_the_last_checkpoint_nor_the_run(fit, project, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def factors():
        for step in range(1, 31):
            # From step 15 to step 29, no file can grow past 50 bytes.
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]) if 15 <= step < 30 else limits)
            yield 1

    try:
        assert fit("fp32", factors(), save_steps=7) == pytest.approx(2 * (1 - 0.8**30))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in run_of(project).checkpoints.iterdir()) == ["step-14", "step-30"]
    newest_first(run_of(project))[0].verify()
    assert [line["step"] for line in log_lines(project.folder, "checkpoint_failed")] == [21, 28]
    assert [line["step"] for line in log_lines(project.folder)] == list(range(1, 31))
    assert "no checkpoint could be written" in capsys.readouterr().out


def test_a_log_is_rewound_past_a_line_that_was_cut_short(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_text('{"step": 1}\n{"step": 2}\n{"step": 3, "lo')
    metrics_log.append(log, metrics_log.as_line({"event": "oom", "step": 3}))
    metrics_log.rewind(log, 1)
    assert (log_lines(tmp_path), len(log_lines(tmp_path, "oom"))) == ([{"step": 1}], 1)


def test_memory_stays_flat_and_a_leak_is_named(fit, project):
    class Leaky(FitSlope):
        def loss(self, model, batch):
            kept.append(torch.zeros(1000))
            return super().loss(model, batch)

    kept = []
    fit("fp32", max_steps=200)
    assert len({line["live_bytes"] for line in log_lines(project.folder)[2:]}) == 1
    assert not log_lines(project.folder, "leak")
    shutil.rmtree(run_of(project).checkpoints)
    fit("fp32", task=Leaky(()), max_steps=70)
    assert len(log_lines(project.folder, "leak")) == 1


def test_fragmentation_is_told_from_a_full_device():
    assert "4.0 GiB is reserved but unused" in fragmentation_warning(live=12 * 2**30, reserved=16 * 2**30)
    assert fragmentation_warning(live=15 * 2**30, reserved=16 * 2**30) is None


@pytest.mark.parametrize(
    ("schedule", "rest"), [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25]), ("constant", [1, 1, 1])]
)
def test_schedules_warm_up_and_waste_no_step(project, schedule, rest):
    stage = project.plan(project.stage(schedule=schedule, warmup_steps=2, learning_rate=1)).stage
    assert [learning_rate(stage, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *rest])
