"""What `lowres launch` makes of each mishap of its workers. The manual's page on recovery lists them."""

import errno
import json
import os
import re
import signal
from contextlib import ExitStack

import pytest
import torch

from lowres.errors import LowresError
from lowres.launch.cluster import multinode
from lowres.launch.restarting import set_runs_aside
from lowres.launch.supervision.supervisor import MAX_RESTARTS, supervise
from lowres.run.checkpoints import newest_first
from lowres.run.lock import locked
from lowres.run.rank_status import OomReport
from tests.support.mishaps import STEPS, assert_learnt_the_line, in_workers, line_stage, mishap
from tests.support.project import final_weights, log_lines
from tests.support.running import Running, are_gone


def test_all_ranks_save_and_start_again_when_cublas_fails_on_one(launch):
    log = launch(mishap("cublas", step=3, rank=1, over=2), "ddp")
    assert re.search(r"step 3: out of memory on 4 examples \(CUDA error: CUBLAS.*starting again", log)
    assert launch.events("resume") == [2]
    assert_learnt_the_line(launch.run.path)


def test_zero_starts_again_when_evaluation_runs_out_of_memory(launch):
    launch(mishap("out of memory", "metrics", step=STEPS, rank=1, over=2), "zero2", micro_batch_size=4)
    assert launch.events("oom", "training") == [False]
    assert launch.events("resume") == launch.events("eval") == [STEPS]
    assert_learnt_the_line(launch.run.path)


def test_the_probe_lowers_a_fixed_micro_batch_on_every_rank(launch):
    launch(mishap("out of memory", rank=1, over=2), "ddp", micro_batch_size=4)
    assert (launch.events("budget", "micro_batch_size"), launch.events("oom")) == ([2], [])
    assert_learnt_the_line(launch.run.path)


def test_the_probe_names_the_rows_that_do_not_fit_alone(launch):
    log = launch(mishap("out of memory"), code=3)
    assert re.search(r"out of memory on 1 example:\s+points.txt:1", log)
    assert not log_lines(launch.run.path)


def test_zero_trains_up_to_a_row_that_does_not_fit_again_to_save_the_run(launch):
    log = launch(mishap("out of memory", step=3, rank=1), "zero3", micro_batch_size=1, code=3)
    assert "training up to step 2 again" in log
    assert launch.saved() == [2]
    launch()
    assert launch.events("resume") == [2]
    assert_learnt_the_line(launch.run.path)


@pytest.mark.parametrize(
    ("what", "expected"),
    [("out of memory", "out of memory outside a micro-batch"), ("cublas", "a CUDA library failed")],
)
def test_a_model_that_does_not_load_is_not_tried_again(launch, what, expected):
    log = launch(mishap(what, "build"), code=1)
    assert expected in log
    assert "starting again" not in log
    assert "Traceback" not in log


def test_answers_come_fewer_at_a_time_and_restarts_have_an_end(project):
    plan, tried = project.plan(line_stage(project)).changed(answers_at_a_time=100), []
    plan.run.path.mkdir(parents=True)

    def always_short(plan, _):
        tried.append((count := plan.answers_at_a_time, plan.micro_batch_size))
        limits = {"micro_batch_size": count - 1, "room_bytes": None}
        return OomReport(step=1, training=False, answering=True, examples=count, rows=[], **limits)

    with pytest.raises(LowresError, match=r"eval\.metrics=loss") as caught:
        supervise(plan, print, always_short)
    assert caught.value.exit_code == 3
    assert tried == [(100 - restarts, plan.micro_batch_size) for restarts in range(MAX_RESTARTS + 1)]


@pytest.mark.parametrize(
    ("place", "step", "signals", "saved"),
    [("build", 0, 1, []), ("metrics", STEPS, 1, [STEPS]), ("loss", 2, 2, [])],
    ids=["before-step-1", "in-evaluation", "second-signal"],
)
def test_a_stop_does_not_wait(launch, place, step, signals, saved):
    with launch.in_background(mishap("hang", place, step=step)) as running:
        running.until(lambda: "hanging" in running.output)
        family = running.family()
        for _ in range(signals):
            running.launcher.send_signal(signal.SIGTERM)
            running.until(lambda: "a second signal stops at once" in running.output)
        assert "stopped by SIGTERM" in running.ends_with(143)
    assert are_gone(family)
    assert launch.saved() == saved


def test_a_stop_that_cannot_be_saved_is_a_failure(launch):
    launch.run.path.mkdir(parents=True)
    launch.run.checkpoints.touch()  # a file, in which nothing can be saved
    assert "stopped, and no checkpoint could be written" in launch(mishap("SIGTERM", step=2, rank=1), "ddp", code=1)


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("crash", r"(?s)error: rank 1: .*the task's own fault"),
        ("SIGKILL", "error: rank 1 was killed in step 2"),
        ("hang", r"(?s)mishaps.py\", line \d+ in _meet.*error: rank 1 is stuck in step 2"),
    ],
    ids=["crash", "SIGKILL", "hang"],
)
def test_only_the_rank_at_fault_is_blamed(launch, what, expected):
    patience = {"LOWRES_STALL_SECONDS": "3"} if what == "hang" else {}
    log = launch(mishap(what, step=2, rank=1) | patience, "ddp", code=1)
    assert re.search(expected, log)
    assert not re.search("rank 0|gloo|ChildFailedError", log)


def test_workers_that_do_not_start_leave_their_last_words(launch, tmp_path):
    broken = in_workers(tmp_path, "import os; os.write(2, b'a broken install'); os._exit(1)")
    assert re.search(r"the workers did not start:\s+a broken install", launch(broken, code=1))


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(launch, engine):
    launch(mishap("overflow", step=2, rank=1), engine, dtype="fp16")
    assert launch.events("overflow") == [2]
    assert_learnt_the_line(launch.run.path, STEPS - 1, rtol=2e-3)


@pytest.mark.parametrize(("engine", "dtype"), [("ddp", "bf16"), ("zero2", "fp32"), ("zero3", "bf16")])
def test_a_nan_on_one_rank_stops_the_run_and_names_that_ranks_rows(launch, engine, dtype):
    log = launch(mishap("nan", step=3, rank=1), engine, {"save_steps": 1}, dtype=dtype, code=1)
    assert "not finite at step 3" in log
    assert [len(rows) for rows in launch.events("diverged", "rows")] == [4]
    assert launch.saved() == [2, 1]


def test_weights_that_are_not_finite_are_not_saved(launch):
    log = launch(stage={"learning_rate": 3e38, "save_steps": 1}, code=1)
    assert "is not finite, so no checkpoint was written" in log
    assert launch.saved() == []


SPOILING_DISK = """
import pathlib, safetensors.numpy
write = safetensors.numpy.serialize_file
def spoiling(tensors, path, **options):
    write(tensors, path, **options)
    if "checkpoints" in (path := pathlib.Path(path)).parts:
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
safetensors.numpy.serialize_file = spoiling
"""


def test_a_checkpoint_that_reads_back_wrong_is_not_kept_and_training_goes_on(launch, tmp_path):
    assert "what was read back differs" in launch(in_workers(tmp_path, SPOILING_DISK), "zero3", {"save_steps": 2})
    assert (launch.events("checkpoint_failed"), launch.saved()) == ([2, 4, 4], [])
    assert_learnt_the_line(launch.run.path)


def test_all_ranks_pass_over_a_damaged_checkpoint(launch):
    launch(mishap("SIGTERM", step=3), stage={"save_steps": 1}, code=143)
    newest_first(launch.run)[0].tensor_files[0].write_bytes(b"")
    assert "step-3.damaged" in launch(None, "zero2")
    assert launch.events("resume") == [2]
    assert_learnt_the_line(launch.run.path)


def test_a_resume_refuses_another_model_or_stage_and_logs_other_settings(launch, project):
    launch(mishap("SIGTERM", step=2), code=143)
    assert "the model has changed since its checkpoint" in launch(mishap("wider", "build"), code=1)
    # As with a pasted command, no launcher has compared the stages.
    with Running.of_plan(project.plan(line_stage(project, seed=1))) as running:
        assert "these checkpoints are of a different stage" in running.ends_with(1)
    launch(dtype="bf16", optimizer="adamw")
    assert launch.events("resume", "changes") == [["`dtype` is bf16 (it was fp32)", "adamw starts with no state"]]


def test_a_file_system_without_locks_gets_a_note(launch, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", no_locks)
    with locked(launch.run, "launcher"):
        assert "cannot be locked" in capsys.readouterr().err


def test_a_stop_that_comes_while_a_rank_reports_a_crash_is_not_taken_for_a_kill(launch, tmp_path):
    stopping = "import os, traceback; traceback.format_exc = lambda: os.kill(os.getpid(), 15) or ''"
    assert "stopped by SIGTERM" in launch(in_workers(tmp_path, stopping) | mishap("crash", step=2), code=143)


def test_a_checkpoint_in_several_files_resumes(launch, tmp_path):
    small_files = in_workers(tmp_path, "from lowres.train import checkpoints; checkpoints._FILE_BYTES = 1")
    launch(small_files | mishap("SIGTERM", step=2), optimizer="adamw", code=143)
    assert len(newest_first(launch.run)[0].tensor_files) == 3
    launch(optimizer="adamw")
    assert launch.events("resume", "changes") == [[]]
    resumed = final_weights(launch.run.path)
    launch(stage={"output_dir": "undisturbed"}, optimizer="adamw")
    assert resumed["weight"].equal(final_weights(tmp_path / "undisturbed")["weight"])


def test_a_launch_waits_for_the_workers_of_a_killed_launcher(launch, monkeypatch):
    with ExitStack() as workers:
        workers.enter_context(locked(launch.run, "workers"))
        launch.run.metrics.touch()
        monkeypatch.setattr("time.sleep", lambda _: workers.close())
        set_runs_aside([launch.run], None, print)
    assert not launch.run.metrics.exists()


def test_a_node_that_goes_silent_is_given_up():
    store = torch.distributed.HashStore()
    follower = multinode._Follower(store, rank=1)

    def poll(beats):
        for beat in beats:
            store.set("heartbeat/1", json.dumps({"beats": beat}))
            follower.report()

    poll(range(1000))
    with pytest.raises(LowresError, match="node 1 has stopped answering"):
        poll([1000] * 1000)
