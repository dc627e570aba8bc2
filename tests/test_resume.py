"""Runs that change machines or run out of memory, in real processes, against an undisturbed one."""

import json
import re
import shutil

import pytest
import torch

from lowres.config.loading import load_profile, load_stage
from lowres.errors import LowresError
from lowres.launch.earlier_run import Mode
from lowres.launch.planning import plan_stages
from lowres.run.checkpoints import latest_state
from lowres.run.folder import RunFolder
from tests.support import oracle, tiny
from tests.support.against_plain_loop import assert_same_norms, plain_loop
from tests.support.many_plans import launch_together
from tests.support.project import Project, final_weights, log_lines
from tests.support.running import Running
from tests.support.selection import selected_parameters

ONE, DDP = {"devices": 1}, {"devices": 2}
ZERO1, ZERO2, ZERO3 = ({"devices": 2, "zero_stage": stage} for stage in (1, 2, 3))
EIGHT_BITS, OFFLOAD = {"optimizer": "adamw_8bit"}, {"offload": "optimizer"}
FP16, BF16 = {"dtype": "fp16"}, {"dtype": "bf16"}
# Two steps under the first settings, and five, over an epoch's end, under the second.
MOVES = {
    "zero3-to-one": (ZERO3, ONE),
    "one-to-zero3": (ONE, ZERO3),
    "zero2-to-zero3": (ZERO2, ZERO3 | {"offload": "parameters"}),
    "offloaded-zero3-to-zero1": (ZERO3 | OFFLOAD, ZERO1),
    "one-to-offloaded-zero2": (ONE, ZERO2 | OFFLOAD),
    "offloaded-zero2-to-one": (ZERO2 | OFFLOAD, ONE),
}
LOSSY_MOVES = {
    "8-bit-zero2-to-one": (ZERO2 | EIGHT_BITS, ONE | EIGHT_BITS),
    "8-bit-one-to-zero3": (ONE | EIGHT_BITS, ZERO3 | EIGHT_BITS),
    "fp16-zero3-to-one": (ZERO3 | FP16, ONE | FP16),
    "fp16-one-to-zero2": (ONE | FP16, ZERO2 | FP16),
    "bf16-ddp-to-zero3": (DDP | BF16, ZERO3 | BF16),
}
# With the ranks' caps: the share of the planned activations that each has room for.
SHORT = {
    "short-one": (ONE, [0.5]),
    "short-fixed": (ONE | {"micro_batch_size": 8}, [0.5]),
    "short-second-rank": (DDP, [10, 0.6]),
}
STAGE = {"batch_size": 8, "max_steps": 7, "learning_rate": 1e-3, "warmup_steps": 3, "max_grad_norm": 1.0}


def cap(plan, *shares):
    activations = plan.memory.parts["activations"]
    return ",".join(f"{(plan.memory.phases['training'] - (1 - share) * activations) / 1024:f}KiB" for share in shares)


def evaluating(project, name, count):
    """On rows so long that evaluation takes more memory than training."""
    clips = [str(project.assets / f"{number % 8}.wav") for number in range(count)]
    rows = tiny.write_rows(project.folder / f"{name}.jsonl", [{"audio": at, "response": "low " * 100} for at in clips])
    stage = project.stage(name, max_steps=1, data={"eval": str(rows), "max_tokens": 500})
    return project.plan(stage, micro_batch_size=8, gradient_checkpointing=True).changed(probes=[])


def with_a_clip_gone_bad(project):
    """Three rows name it, and it is emptied once they have been checked."""
    clip = shutil.copy(project.assets / "0.wav", project.folder / "bad.wav")
    rows = [{"audio": str(project.assets / f"{n}.wav" if n % 3 else clip), "response": "low"} for n in range(8)]
    data = {"train": str(tiny.write_rows(project.folder / "gone.jsonl", rows))}
    ways = {
        "gone-one": ("skip", ONE),
        "gone-zero3": ("skip", ZERO3 | {"micro_batch_size": 1, "encoder_cache": False}),
        "gone-stops": ("error", ONE | {"encoder_cache": False}),
        "gone-stops-the-cache": ("error", ONE),
    }
    plans = [
        project.plan_alike(project.stage(name, data=data | {"bad_rows": policy}), optimizer="sgd", **settings)
        for name, (policy, settings) in ways.items()
    ]
    clip.write_bytes(b"")
    return plans


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, request):
    project = Project(tmp_path_factory.mktemp("resume"), assets)

    def plan(name, settings):
        stage = project.stage(name, **STAGE, data={"eval": str(assets / "train.jsonl")})
        return project.plan_alike(stage, **{"gradient_checkpointing": False} | settings)

    def launch(plans, extras):
        for kind in {(plan.world_size, plan.zero_stage > 0) for plan in plans}:
            alike = [plan for plan in plans if (plan.world_size, plan.zero_stage > 0) == kind]
            outputs.append(launch_together(alike, extras=extras))

    selected = {given["name"] for given in selected_parameters(request)}
    moves, outputs = {name: move for name, move in (MOVES | LOSSY_MOVES).items() if name in selected}, []
    # Without the probe, which would find the shortage before a step could.
    short = {name: plan(name, settings).changed(probes=[]) for name, (settings, _) in SHORT.items()}
    caps = {name: {"cap": cap(short[name], *shares)} for name, (_, shares) in SHORT.items()}
    begun = [plan(name, first) for name, (first, _) in moves.items()] + [plan("short-zero2", ONE), plan("refused", ONE)]
    pauses = {plan.run.path.name: {"pause_after": 2} for plan in begun}
    few, many, tight = (evaluating(project, name, rows) for name, rows in (("few", 8), ("many", 80), ("tight", 8)))
    training, evaluation = (few.memory.phases[phase] for phase in ("training", "evaluation"))
    caps |= {
        "many": {"cap": f"{1.02 * evaluation / 1024:f}KiB"},
        "tight": {"cap": f"{(training + evaluation) // 2048}KiB"},
    }
    # Paused between its checkpoint and its evaluation. It gets worse, on answers that it is never taught.
    watched = {
        "max_steps": 6,
        "learning_rate": 0.03,
        "schedule": "constant",
        "eval": {"steps": 2, "metrics": ["loss", "cer"]},
    }
    unseen = [{"audio": str(assets / f"{number}.wav"), "prompt": "", "response": "ZQXJKVBZQX"} for number in range(3)]
    data = {"eval": str(tiny.write_rows(project.folder / "unseen.jsonl", unseen)), "max_tokens": 40}
    stage = project.stage("watched", **watched, data=data)
    begun.append(project.plan_alike(stage))
    pauses["watched"] = {"pause_after": 2}
    unsaved = project.plan_alike(project.stage("unsaved", **watched, data=data))
    unsaved.run.path.mkdir(parents=True)
    unsaved.run.predictions(2).parent.touch()  # a file, where the folder is to be
    gone = with_a_clip_gone_bad(project)
    launch([plan("undisturbed", ONE), *gone, unsaved, *begun, *short.values(), few, many, tight], pauses | caps)
    launch([*(plan(name, second) for name, (_, second) in moves.items()), project.plan_alike(stage, **ZERO2)], {})

    def finished(name):
        assert (project.folder / "runs" / name / "final").exists(), "\n".join(outputs)
        return project.folder / "runs" / name

    finished.plan, finished.project = plan, project
    return finished


def assert_undisturbed(runs, name):
    run, expected = runs(name), runs("undisturbed")
    torch.testing.assert_close(final_weights(run), final_weights(expected), rtol=0, atol=1e-5)
    for key in ("step", "examples", "learning_rate", "loss", "grad_norm"):
        assert [line[key] for line in log_lines(run)] == pytest.approx(
            [line[key] for line in log_lines(expected)], rel=1e-5
        )
    (found,), (wanted,) = (log_lines(folder, "eval") for folder in (run, expected))
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=1e-5)


@pytest.mark.parametrize("name", MOVES)
def test_a_run_resumes_under_another_engine(runs, name):
    assert_undisturbed(runs, name)
    assert [line["step"] for line in log_lines(runs(name), "resume")] == [2]


@pytest.mark.parametrize("name", LOSSY_MOVES)
def test_lossy_state_resumes_too(runs, name):
    def flat(tensors):
        return torch.cat([tensors[key].flatten() for key in sorted(tensors)])

    miss = flat(final_weights(runs(name))) - flat(final_weights(runs("undisturbed")))
    # Without its moments, Adam's next steps would be out by about the learning rate.
    assert miss.abs().mean() < 0.1 * STAGE["learning_rate"]
    plan = runs.plan(name, LOSSY_MOVES[name][1])
    assert_same_norms(plan, plain_loop(plan)[1].norms)
    counters = latest_state(plan.run).counters
    assert counters.optimizer_steps == 7
    assert (counters.loss_scale, counters.steps_at_scale) == ((4096, 7) if "fp16" in name else (None, 0))


@pytest.mark.parametrize("name", SHORT)
def test_a_rank_that_runs_out_of_memory_redoes_its_share(runs, name):
    assert_undisturbed(runs, name)
    events = log_lines(runs(name), "oom")
    assert {event["rank"] for event in events} == {len(SHORT[name][1]) - 1}
    assert len(events) <= 3, "the budget did not learn"


@pytest.mark.parametrize(("name", "settings", "probed"), [("short-zero2", ZERO2, False), ("short-zero3", ZERO3, True)])
def test_zero_starts_again_with_smaller_micro_batches(runs, name, settings, probed):
    plan = runs.plan(name, settings)
    with Running.of_plan(plan if probed else plan.changed(probes=[]), LOWRES_MEMORY_CAP=cap(plan, 0.68)) as running:
        assert "Traceback" not in running.ends_with(0)
    assert_undisturbed(runs, name)
    assert log_lines(runs(name), "oom")[0]["step"] == (0 if probed else 3)


@pytest.mark.parametrize(("name", "runs_out"), [("many", False), ("tight", True)])
def test_evaluation_takes_no_more_for_ten_times_the_rows_and_survives_a_shortage(runs, name, runs_out):
    (found,), (wanted,) = (log_lines(runs(run), "eval") for run in (name, "few"))
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=1e-5)
    events = [line["event"] for line in map(json.loads, (runs(name) / "metrics.jsonl").open()) if "event" in line]
    assert events[events.index("memory") + 1 :] == ["oom"] * runs_out + ["eval"]


def test_evaluation_comes_on_schedule_through_a_resume_and_keeps_the_best_weights(runs):
    run = RunFolder(runs("watched"))
    losses = {line["step"]: line["metrics"]["loss"] for line in log_lines(run.path, "eval")}
    assert [line["step"] for line in log_lines(run.path, "eval")] == [2, 4, 6]
    assert all(len(run.predictions(step).read_text().splitlines()) == 3 for step in losses)
    best = min(losses, key=losses.get)
    assert best == json.loads((run.best.final / "best.json").read_text())["step"] < 6
    stage = load_stage(runs.project.folder / "watched.yaml").stage
    llm, projector, _ = oracle.stock_model(stage, final_weights(run.best.path), width=32)
    assert oracle.mean_loss(llm, projector, oracle.read_examples(stage, stage.data.eval)).item() == pytest.approx(
        losses[best], rel=1e-4
    )


def test_a_file_that_goes_bad_in_mid_run_obeys_bad_rows_on_any_engine(runs):
    one, sharded = runs("gone-one"), runs("gone-zero3")
    torch.testing.assert_close(final_weights(one), final_weights(sharded), rtol=0, atol=1e-5)
    for run in (one, sharded):
        listed = [json.loads(line)["row"] for line in (run / "skipped-rows.jsonl").read_text().splitlines()]
        assert sorted(listed) == [1, 1, 4, 4, 7, 7], "once in each of two epochs"
        assert log_lines(run, "skipped")[0]["rows"] == 3
    assert re.search(r"gone.jsonl:[147] .* has gone bad", (one.with_name("gone-stops") / "error.txt").read_text())
    assert re.search(r"AudioError: .*bad\.wav", (one.with_name("gone-stops-the-cache") / "error.txt").read_text())


def test_answers_that_cannot_be_saved_do_not_cost_the_training(runs):
    run = RunFolder(runs("undisturbed").with_name("unsaved"))
    assert [line["step"] for line in log_lines(run.path, "predictions_failed")] == [2, 4, 6]
    assert [line["step"] for line in log_lines(run.path, "eval")] == [2, 4, 6]
    assert run.finished


def test_a_changed_stage_is_refused_unless_it_restarts(runs):
    def planned(*changes, **options):
        file = load_stage(runs.project.folder / "refused.yaml", changes)
        return plan_stages([file], load_profile("cpu"), rehearse=False, dry_run=False, **options)[0]

    assert "will resume" in planned("save_steps=3", "save_minutes=1", "data.eval=null").notes[-1]
    with pytest.raises(LowresError, match=r"`learning_rate` is 0.5 \(it was 0.001\)(.|\n)*--restart"):
        planned("learning_rate=0.5")
    with pytest.raises(LowresError, match="training data has changed"):
        planned(f"data.train={runs.project.assets / 'eval.jsonl'}")
    assert planned("learning_rate=0.5", mode=Mode.RESTART).plan.fits
