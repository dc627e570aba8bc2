"""Every engine, in real processes, against the plain loop."""

from dataclasses import dataclass, field
from functools import cache

import pytest
import torch

from lowres.config.loading import load_profile, load_stage
from lowres.launch.planning import make_planner
from tests.support.against_plain_loop import distance, plain_loop, stage_changes
from tests.support.many_plans import launch_together
from tests.support.project import Project, final_weights, log_lines, profile_overrides
from tests.support.selection import selected_parameters, slow, slow_unless

ENGINES = {
    "one": {"devices": 1, "zero_stage": 0},
    "ddp": {"devices": 2, "zero_stage": 0},
    "zero1": {"devices": 2, "zero_stage": 1},
    "zero2": {"devices": 2, "zero_stage": 2},
    "zero3": {"devices": 2, "zero_stage": 3},
    "zero2-alone": {"devices": 1, "zero_stage": 2},
    "zero3-alone": {"devices": 1, "zero_stage": 3},
}
# Of the plain loop's movement. The nearest that a lossy setting comes is about 1e-4, depending on the CPU's kernels.
AS_EXACT_AS_FP32 = 3e-5
MAIN = ("one", "ddp", "zero1", "zero2", "zero3")


@dataclass
class Case:
    engine: str
    stage: str = "lora"
    settings: dict = field(default_factory=dict)
    after: "Case | None" = None

    def __str__(self):
        settings = [f"{key}={value}" for key, value in self.settings.items()]
        return "-".join([self.engine, self.stage, *settings, *([f"after-{self.after}"] if self.after else [])])


def cases(engines, stage="lora", **settings):
    return [Case(engine, stage, settings) for engine in engines]


def chain(engine, *links):
    made = []
    for stage, settings in links:
        made.append(Case(engine, stage, {"micro_batch_size": 3, **settings}, made[-1] if made else None))
    return made


EXACT = [
    *(
        case
        for size in (1, 2, 8)
        for on in (False, True)
        for case in cases(MAIN, micro_batch_size=size, gradient_checkpointing=on)
    ),
    # So little memory that steps are split by their examples' sizes.
    *cases(["one", "ddp", "zero2", "zero3"], micro_batch_size="auto", memory="1.4MiB"),
    *cases(["one", "ddp", "zero2", "zero3"], "grouped", micro_batch_size="auto"),
    *cases(["one", "zero3"], "questions", micro_batch_size=8, encoder_cache=False, gradient_checkpointing=True),
    *cases(["one", "zero3"], "questions", micro_batch_size=8, packing=False),
    # Alone in its micro-batch, a row with no audio must still keep step with the other rank.
    *cases(["one", "zero2", "zero3"], "chats", micro_batch_size=1, encoder_cache=False, packing=False),
    *cases(["one", "ddp", "zero3"], "chats", micro_batch_size="auto"),
    *cases(["one", "zero3"], "trim-linear", encoder_cache=False, packing=False),
    *cases(["one", "zero3"], "wav2vec2-qformer-gpt2", encoder_cache=False),
    *cases(["one", "zero2"], "grouped", selective_checkpointing=True),
    *cases(["one"], selective_checkpointing=True, quantization="nf4"),
    *cases(["one"], "wavlm-gpt2", selective_checkpointing=True, tuning="full"),
    *cases(MAIN, "clipped"),
    *cases(MAIN, "gentle", optimizer="adamw"),
    *cases(MAIN, tuning="full"),
    *cases(["one", "zero3"], "wavlm-gpt2", tuning="full", gradient_checkpointing=True),
    *cases(["one", "ddp", "zero2", "zero3"], "trim-linear"),
    *cases(["one", "ddp", "zero2", "zero3"], "wav2vec2-qformer-gpt2"),
    *cases(["one", "zero3"], "llm-only", gradient_checkpointing=True),
    *cases(["zero1", "zero2", "zero3", "zero2-alone"], "clipped", offload="optimizer"),
    *cases(["zero2"], "gentle", offload="optimizer", optimizer="adamw"),
    *cases(["zero3", "zero3-alone"], offload="parameters"),
    *cases(["one", "ddp", "zero2", "zero3"], quantization="nf4", gradient_checkpointing=True),
    *cases(["zero3"], quantization="nf4", offload="parameters"),
    # Carried tensors that go on learning, that stay frozen, and that LoRA comes to wrap.
    *(
        case
        for engine in ("one", "zero2", "zero3")
        for case in chain(engine, ("lora", {"tuning": "full"}), ("llm-only", {}), ("clipped", {}))
    ),
]
# With the share of the plain loop's movement by which each may miss it.
LOSSY = [
    *((case, 0.15) for case in cases(["one", "ddp", "zero2"], quantization="int8", gradient_checkpointing=True)),
    *((case, 0.10) for case in cases(MAIN, "clipped", dtype="bf16", gradient_checkpointing=True)),
    *((case, 0.02) for case in cases(MAIN, "clipped", dtype="fp16", gradient_checkpointing=True)),
    *((case, 0.10) for case in cases(["one", "zero2", "zero3"], "clipped", dtype="bf16", tuning="full")),
    *((case, 0.02) for case in cases(["zero2", "zero3"], "clipped", dtype="fp16", offload="optimizer")),
    *((case, 0.10) for case in cases(["zero1"], "clipped", dtype="bf16", offload="optimizer")),
    *((case, 0.10) for case in cases(["zero3"], "clipped", dtype="bf16", offload="parameters")),
    *((case, 0.10) for case in cases(["one", "zero3"], "clipped", dtype="bf16", quantization="nf4")),
    *((case, 0.15) for case in cases(["one", "zero2"], "clipped", dtype="fp16", quantization="int8")),
    *((case, 0.10) for case in cases(["one", "zero2"], "grouped", dtype="bf16", selective_checkpointing=True)),
    *((case, 0.15) for case in cases(["one"], quantization="int8", selective_checkpointing=True)),
    *((case, 0.02) for case in cases(["one", "zero3"], "clipped", dtype="fp16", tuning="full", encoder_cache=False)),
    *((case, 0.10) for case in cases(["one", "zero3"], "wav2vec2-qformer-gpt2", dtype="bf16")),
    *((case, 0.02) for case in cases(["one", "zero3"], "trim-linear", dtype="fp16")),
    *((case, 0.10) for case in cases(["one", "ddp", "zero2", "zero3"], "gentle", optimizer="adamw_8bit")),
    *((case, 0.10) for case in cases(["one", "zero2"], "gentle", optimizer="paged_adamw_8bit")),
    *((case, 0.10) for case in cases(["zero2"], "gentle", optimizer="adamw_8bit", offload="optimizer")),
]
ALL = {str(case): case for case in [*EXACT, *(case for case, _ in LOSSY)]}


def one_engine_each():
    """Each setting on one of its engines, in turn. The others are slow tests."""
    alike = {}
    for case in ALL.values():
        alike.setdefault((case.stage, str(case.settings)), []).append(case)
    return [group[number % len(group)] for number, group in enumerate(alike.values())]


QUICK = one_engine_each()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, assets, request):
    """Gives a case's plan once it has run. The selected cases that can share a launch run together."""
    project = Project(tmp_path_factory.mktemp("engines"), assets)
    selected = {str(given["case"]) for given in selected_parameters(request)}
    for name, case in reversed(ALL.items()):
        if name in selected and case.after:
            selected.add(str(case.after))

    def kind(case):
        return ENGINES[case.engine]["devices"], ENGINES[case.engine]["zero_stage"] > 0

    @cache
    def planned(name):
        """With what it will leave, so that a chain of stages can share a launch."""
        case = ALL[name]
        changes, parent = stage_changes(case.stage, assets), None
        if case.after:
            earlier, parent = planned(str(case.after))
            changes["init_from"] = str(earlier.run.path)
        settings = {"optimizer": "sgd", "micro_batch_size": 2, **ENGINES[case.engine], **case.settings}
        source = load_profile("cpu", profile_overrides(**settings))
        stage = load_stage(project.stage(name, **changes)).stage
        return make_planner(stage, source.profile.tuning, parent, no_data=False).plan(source)

    @cache
    def launch(group):
        return launch_together(
            [planned(name)[0] for name, case in ALL.items() if kind(case) == group and name in selected]
        )

    def finished(case):
        output, (plan, _) = launch(kind(case)), planned(str(case))
        assert plan.run.finished, output
        return plan

    return finished


@pytest.mark.parametrize("case", slow_unless(QUICK, EXACT), ids=str)
def test_gives_the_weights_of_the_plain_loop(trained, case):
    plan = trained(case)
    start, expected = plain_loop(plan)
    weights = final_weights(plan.run.path)

    stored = {name for name in start if name.split(".")[0] in plan.stage.train or case.after}
    assert weights.keys() == stored
    for name, value in weights.items():
        torch.testing.assert_close(
            value, expected.weights[name], rtol=0, atol=1e-5, msg=lambda text, n=name: f"{n}: {text}"
        )
    if case.stage == "clipped" and not case.after:  # as most lossy cases are
        assert distance(weights, expected.weights) / distance(expected.weights, start) < AS_EXACT_AS_FP32
    for part in plan.stage.train:
        moved = max((value - start[name]).abs().max() for name, value in weights.items() if name.startswith(part))
        assert moved > 1e-3, f"the {part} hardly moved, so agreeing within 1e-5 shows nothing"

    steps = log_lines(plan.run.path)
    assert [line["examples"] for line in steps] == [5, 5, 1, 5]
    assert [line["loss"] for line in steps] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in steps] == pytest.approx(expected.norms, rel=1e-4)
    assert log_lines(plan.run.path, "eval")[0]["metrics"]["loss"] == pytest.approx(expected.eval_loss, rel=1e-5)
    assert log_lines(plan.run.path, "start")[0]["world_size"] == ENGINES[case.engine]["devices"]
    if "memory" in case.settings:
        assert plan.budget.examples_that_fit([points[-1] for points in plan.budget.grid]) < plan.micro_batch_size
    if plan.stage.max_grad_norm:
        assert min(expected.norms) > plan.stage.max_grad_norm, "clipping was never at work"


@pytest.mark.parametrize(("case", "tolerance"), [pair if pair[0] in QUICK else slow(*pair) for pair in LOSSY], ids=str)
def test_lossy_settings_follow_the_plain_loop(trained, case, tolerance):
    plan = trained(case)
    start, expected = plain_loop(plan)
    weights = final_weights(plan.run.path)

    assert {value.dtype for value in weights.values()} == {torch.float32}
    miss = distance(weights, expected.weights) / distance(expected.weights, start)
    assert miss < tolerance
    assert miss > AS_EXACT_AS_FP32, "as exact as fp32, so the setting was not applied"
    assert [line["loss"] for line in log_lines(plan.run.path)] == pytest.approx(expected.losses, rel=0.02)
    assert not log_lines(plan.run.path, "overflow")
