"""Kills, signals, stuck ranks and rows that do not fit, under the real supervisor."""

import signal
import socket
from contextlib import suppress

import psutil
import pytest
import torch

from lowres.errors import LowresError
from lowres.launch.supervision.watchdog import interpret_exit
from lowres.run.checkpoints import newest_first
from lowres.run.folder import RunFolder
from lowres.run.rank_status import RankStatus
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import final_weights, log_lines, set_flags
from tests.support.running import Running, are_gone

ENDLESS = {"max_steps": 10**6, "learning_rate": 1e-5}


def test_kills_at_any_moment_change_nothing_even_with_dropout(project):
    stage = {"max_steps": 150, "learning_rate": 1e-3, "lora": {"dropout": 0.2}}
    undisturbed = project.plan_alike(project.stage("undisturbed", **stage))
    launch_together([undisturbed])
    plan = project.plan_alike(project.stage(**stage, save_steps=4))
    partial = plan.run.checkpoints / "partial"

    def caught_in_a_save(worker):
        if not (partial / "tensors-0.safetensors").exists() or not newest_first(plan.run):
            return False
        worker.suspend()
        running.until(lambda: worker.status() == psutil.STATUS_STOPPED)
        if not partial.exists():
            worker.resume()
        return partial.exists()

    with Running.of_plan(plan) as running:
        running.until(lambda: "is ready" in running.output)
        worker = running.worker(0)
        running.until(lambda: caught_in_a_save(worker), pause=0)
        worker.kill()
        assert "rank 0 was killed" in running.ends_with(1)
    with Running.of_plan(plan) as running:
        running.until(lambda: "saved" in running.output)
        family = running.family()
        running.launcher.kill()
        assert are_gone(family), "workers outlived their launcher"
    with Running.of_plan(plan) as running:
        running.until(lambda: "resumed" in running.output)
        worker, saved = running.worker(0), newest_first(plan.run)[0].step
        running.until(lambda: f'{{"step": {saved + 6},' in plan.run.metrics.read_text(), pause=0)  # between two saves
        worker.kill()
        running.ends_with(1)
    with Running.of_plan(plan) as running:
        running.ends_with(0)

    assert len(log_lines(plan.run.path, "resume")) == 3
    assert [line["step"] for line in log_lines(plan.run.path)] == list(range(1, 151))
    torch.testing.assert_close(final_weights(plan.run.path), final_weights(undisturbed.run.path), rtol=0, atol=1e-5)
    assert sorted(path.name for path in plan.run.checkpoints.iterdir()) == ["step-148", "step-150"]


@pytest.mark.parametrize(
    ("number", "settings"), [(signal.SIGINT, {}), (signal.SIGTERM, {"devices": 2, "zero_stage": 3})]
)
def test_signals_save_and_a_second_launch_is_refused(project, number, settings):
    stage = project.stage(**ENDLESS)
    run, arguments = (
        RunFolder(project.folder / "runs" / "stage"),
        ["launch", "--profile", "cpu", stage, *set_flags(**settings)],
    )
    with Running(project.folder, ["-m", "lowres", *arguments]) as running:
        running.until_training()
        family = running.family()
        running.launcher.send_signal(signal.SIGUSR1)
        running.until(lambda: newest_first(run))
        if not settings:
            assert "another launch is using" in project.lowres(*arguments, "--restart", code=2).stderr
        running.until(lambda: run.metrics.read_text().splitlines()[-1].startswith('{"step"'))
        # A scheduler signals every process of a job; a terminal, only the launcher.
        for process in [running.launcher, *(family if settings else ())]:
            process.send_signal(number)
        assert "Traceback" not in running.ends_with(128 + number)
    assert are_gone(family)
    last, asked = newest_first(run)
    last.verify()
    assert asked.step < last.step == log_lines(run.path)[-1]["step"]


def test_ranks_meet_though_torchs_port_is_taken_and_a_stuck_one_is_named(project):
    plan = project.plan_alike(project.stage(**ENDLESS), devices=2)
    with socket.socket() as other_launch:
        with suppress(OSError):  # taken already
            other_launch.bind(("127.0.0.1", 29500))
            other_launch.listen()
        with Running.of_plan(plan, LOWRES_STALL_SECONDS="5") as running:
            running.until_training()
            family, worker = running.family(), running.worker(1)
            worker.suspend()
            assert "rank 1 is stuck in step" in running.ends_with(1)
    assert are_gone(family)


def test_only_the_first_cause_is_told():
    def status(rank, time, state, message=""):
        return RankStatus(rank=rank, pid=1, time=time, state=state, message=message, exit_code=143)

    statuses = [
        status(0, 2.0, "failed", "connection reset"),
        status(1, 1.0, "failed", "bad clip"),
        status(2, 0.5, "stopped"),
    ]
    with pytest.raises(LowresError, match=r"^rank 1: bad clip$"):
        interpret_exit(statuses, [], [], "torchrun's traceback")
    with pytest.raises(LowresError, match=r"^rank 3 was killed.*-9"):
        interpret_exit(statuses, [status(3, 0.0, "working")], [], "")
    with pytest.raises(LowresError, match="did not start:\nno module"):
        interpret_exit([], [], [], "no module")


def test_a_row_that_does_not_fit_is_named_after_a_save_and_then_checkpointed_through(project):
    rows = [{"audio": str(project.assets / f"{number}.wav"), "response": "low"} for number in range(6)]
    rows[0]["response"] = "low " * 100  # the seed puts it in the second step
    tiny.write_rows(project.folder / "rows.jsonl", rows)
    changes = {"data": {"train": "rows.jsonl", "max_tokens": 500}, "batch_size": 3, "max_steps": 2}
    stage = project.stage(**changes)
    fixed = {"micro_batch_size": 1, "selective_checkpointing": False, "optimizer": "sgd"}
    plain, whole = (project.plan_alike(stage, gradient_checkpointing=on, devices=2, **fixed) for on in (False, True))
    cap = f"{(plain.memory.phases['training'] + whole.memory.phases['training']) // 2048}KiB"

    with Running.of_plan(plain.changed(probes=[]), LOWRES_MEMORY_CAP=cap) as running:
        output = running.ends_with(3)
    assert all(text in output for text in ("rows.jsonl:1 (", "saved at step 1", "profile.gradient_checkpointing=auto"))
    assert "Traceback" not in output

    with Running.of_plan(project.plan_alike(stage, **fixed), LOWRES_MEMORY_CAP=cap) as running:
        assert "with every layer checkpointed" in running.ends_with(0)
    assert [line["step"] for line in log_lines(plain.run.path)] == [1, 2]
