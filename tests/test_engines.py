"""Every engine, in real processes, against the plain loop."""

from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch

from lowres.config.loading import load_profile, load_stage
from lowres.config.settings import Settings
from lowres.launch.planning import plan_on_profiles
from scripts.memory_tables import stage_for
from tests.support.against_plain_loop import assert_same_norms, distance, plain_loop, stage_changes
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, REPOSITORY, Project, final_weights, log_lines
from tests.support.selection import selected_parameters

# Two ranks stand for any number over one.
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

BF16, FP16, NF4, INT8 = {"dtype": "bf16"}, {"dtype": "fp16"}, {"quantization": "nf4"}, {"quantization": "int8"}
ADAMW, EIGHT_BITS, PAGED = ({"optimizer": name} for name in ("adamw", "adamw_8bit", "paged_adamw_8bit"))
WHOLE, KEPT, SOME = ({"gradient_checkpointing": value} for value in (True, False, 0.5))
SELECTIVE, FULL = {"selective_checkpointing": True}, {"tuning": "full"}
OFFLOAD, OFFLOAD_ALL = {"offload": "optimizer"}, {"offload": "parameters"}
UNCACHED, PADDED = {"encoder_cache": False}, {"packing": False}
BY_1, BY_2, BY_3, BY_8, AUTO = ({"micro_batch_size": size} for size in (1, 2, 3, 8, "auto"))
SHIPPED, STREAMED = ADAMW | AUTO, {"layer_streaming": True}

# A row has the engines that CI trains on, those that are slow tests, the kind of stage, and its settings.
# Unless it says otherwise, the optimizer is SGD, a micro-batch has 2 examples, and nothing is checkpointed.
# fmt: off
EXACT = [
    ("one",                 "",                      "gentle",      SHIPPED),  # the plan of the profile `cpu`
    ("one zero3",           "ddp zero1 zero2",       "lora",        BY_1 | KEPT),
    ("ddp",                 "one zero1 zero2 zero3", "lora",        BY_1 | WHOLE),
    ("zero1",               "one ddp zero2 zero3",   "lora",        BY_2 | KEPT),
    ("zero2",               "one ddp zero1 zero3",   "lora",        BY_2 | WHOLE),
    ("ddp zero3",           "one zero1 zero2",       "lora",        BY_8 | KEPT),
    ("one",                 "ddp zero1 zero2 zero3", "lora",        BY_8 | WHOLE),
    # So little memory that steps are split by their examples' sizes.
    ("ddp zero2",           "one zero3",             "lora",        AUTO | {"memory": "1.4MiB"}),
    ("ddp zero3",           "one zero2",             "grouped",     AUTO),
    ("one",                 "zero3",                 "questions",   BY_8 | UNCACHED | WHOLE),
    ("zero3",               "one",                   "questions",   BY_8 | PADDED),
    # Alone in its micro-batch, a row with no audio must still keep step with the other rank.
    ("zero2 zero3",         "one",                   "chats",       BY_1 | UNCACHED | PADDED),
    ("ddp zero3",           "one",                   "chats",       AUTO),
    ("one",                 "zero3",                 "trim-linear", UNCACHED | PADDED),
    ("ddp",                 "one zero2 zero3",       "trim-linear", {}),
    ("zero3",               "one",                   "wav2vec2-qformer-gpt2", UNCACHED),
    ("zero2",               "one ddp zero3",         "wav2vec2-qformer-gpt2", {}),
    ("one zero2",           "",                      "grouped",     SELECTIVE),
    ("one",                 "",                      "lora",        SELECTIVE | NF4),
    ("one",                 "",                      "wavlm-gpt2",  SELECTIVE | FULL),
    ("one",                 "zero3",                 "wavlm-gpt2",  FULL | WHOLE),
    ("ddp zero3",           "one zero1 zero2",       "lora",        FULL),
    ("zero3",               "one",                   "llm-only",    WHOLE),
    ("ddp zero1 zero3",     "one zero2",             "clipped",     {}),
    ("ddp zero2",           "one zero1 zero3",       "gentle",      ADAMW),
    ("zero1 zero2-alone",   "zero2 zero3",           "clipped",     OFFLOAD),
    ("zero2",               "",                      "gentle",      OFFLOAD | ADAMW),
    ("zero3 zero3-alone",   "",                      "lora",        OFFLOAD_ALL),
    ("ddp zero3",           "one zero2",             "lora",        NF4 | WHOLE),
    ("zero3",               "",                      "lora",        NF4 | OFFLOAD_ALL),
    ("ddp",                 "one",                   "deep",        STREAMED | UNCACHED),
    ("one",                 "ddp",                   "deep",        STREAMED | NF4 | WHOLE),
    ("one ddp zero1 zero2 zero3", "",                "whisper-both",          {}),
    ("one zero3",           "ddp zero1 zero2",       "whisper-decoder",       AUTO),
    ("zero2",               "one ddp zero3",         "whisper-decoder",       FULL | UNCACHED),
    ("ddp zero3",           "one zero1 zero2",       "whisper-whole-encoder", FULL | WHOLE),
    ("zero3",               "one",                   "whisper-both",          NF4 | WHOLE),
    ("",                    "zero3",                 "whisper-both",          OFFLOAD_ALL),
    ("one",                 "zero2",                 "whisper-both",          SELECTIVE),
    ("one",                 "ddp",                   "whisper-both",          STREAMED | WHOLE),
    ("",                    "one",                   "whisper-decoder",       STREAMED | NF4),
    ("one ddp zero1 zero2 zero3", "",                "codec",       AUTO),
    ("zero3",               "one ddp zero2",         "codec-gpt2",  FULL | WHOLE | UNCACHED | PADDED),
    ("one",                 "ddp",                   "codec",       STREAMED | NF4 | WHOLE),
    ("",                    "zero3",                 "codec",       NF4 | OFFLOAD_ALL),
    ("",                    "one zero2",             "codec-gpt2",  SELECTIVE),
]
# Each starts from the one before: carried tensors that go on learning, that stay frozen, and that LoRA comes to wrap.
CHAIN = [
    ("one zero2 zero3",     "",                      "lora",        BY_3 | FULL),
    ("one zero2 zero3",     "",                      "llm-only",    BY_3),
    ("one zero2 zero3",     "",                      "clipped",     BY_3),
]
# The last column is the share of the plain loop's movement by which the weights may miss it.
LOSSY = [
    # What the planner chooses for a 7B LLM on the shipped profiles. Adam takes a full step on a gradient that is
    # only rounding, so these weights miss by more than SGD's. Their gradient norms may not.
    ("one",  "", "gentle", SHIPPED | BF16 | STREAMED | WHOLE,            0.15),  # 1x4g
    ("one",  "", "gentle", SHIPPED | BF16 | STREAMED | SOME | SELECTIVE, 0.15),  # 1x8g
    ("one",  "", "gentle", SHIPPED | BF16 | STREAMED,                    0.15),  # 1x12g
    ("one",  "", "gentle", SHIPPED | FP16 | STREAMED | KEPT | SELECTIVE, 0.10),  # 1x16g
    ("one",  "", "gentle", SHIPPED | BF16,                               0.15),  # 1x24g to 1x80g
    ("one",  "", "gentle", SHIPPED | FP16,                               0.10),  # 1x32g-v100
    ("ddp",  "", "gentle", SHIPPED | FP16 | STREAMED | KEPT | SELECTIVE, 0.10),  # 2x16g
    ("ddp",  "", "gentle", SHIPPED | FP16,                               0.10),  # 2x32g-v100
    ("ddp",  "", "gentle", SHIPPED | FP16 | STREAMED | SOME | SELECTIVE, 0.10),  # 4x16g-v100
    ("ddp",  "", "gentle", SHIPPED | BF16,                               0.15),  # 2x24g and 4x24g
    # The same without streaming, where that differs.
    ("",  "one", "gentle", SHIPPED | BF16 | NF4 | SOME,                  0.30),
    ("",  "one", "gentle", SHIPPED | FP16 | NF4,                         0.20),
    ("zero3", "", "gentle", SHIPPED | FP16 | SOME,                       0.10),

    ("ddp zero2 zero3",     "one zero1",             "clipped",     BF16 | WHOLE,                0.10),
    ("ddp zero3",           "one zero1 zero2",       "clipped",     FP16 | WHOLE,                0.02),
    ("zero3",               "one zero2",             "clipped",     BF16 | FULL,                 0.10),
    ("zero3",               "one",                   "clipped",     FP16 | FULL | UNCACHED,      0.02),
    ("zero2",               "zero3",                 "clipped",     FP16 | OFFLOAD,              0.02),
    ("zero1",               "",                      "clipped",     BF16 | OFFLOAD,              0.10),
    ("zero3",               "",                      "clipped",     BF16 | OFFLOAD_ALL,          0.10),
    ("zero3",               "one",                   "clipped",     BF16 | NF4,                  0.10),
    ("one",                 "zero2",                 "clipped",     FP16 | INT8,                 0.15),
    ("ddp zero2",           "one",                   "lora",        INT8 | WHOLE,                0.15),
    ("one",                 "",                      "lora",        INT8 | SELECTIVE,            0.15),
    ("zero2",               "one",                   "grouped",     BF16 | SELECTIVE,            0.10),
    ("ddp",                 "",                      "grouped",     FP16 | SELECTIVE,            0.02),
    ("one",                 "zero3",                 "wav2vec2-qformer-gpt2", BF16,              0.20),
    ("zero3",               "one",                   "trim-linear", FP16,                        0.02),
    ("ddp zero2",           "one zero3",             "gentle",      EIGHT_BITS,                  0.10),
    ("zero2",               "one",                   "gentle",      PAGED,                       0.10),
    ("zero2",               "",                      "gentle",      EIGHT_BITS | OFFLOAD,        0.10),
    ("one",                 "ddp zero2",             "whisper-both",          FP16 | INT8,       0.15),
    ("zero2",               "one zero3",             "whisper-decoder",       BF16,              0.10),
    ("",                    "one zero2 zero3",       "whisper-whole-encoder", BF16 | FULL,       0.10),
    ("zero3",               "one zero2",             "codec",       FP16,                        0.02),
    ("",                    "one ddp zero2",         "codec",       BF16 | INT8,                 0.15),
]
# fmt: on


@dataclass
class Case:
    engine: str
    slow: bool
    stage: str
    settings: dict = field(default_factory=dict)
    tolerance: float | None = None
    after: "Case | None" = None

    def __str__(self):
        settings = [f"{key}={value}" for key, value in self.settings.items()]
        return "-".join([self.engine, self.stage, *settings, *([f"after-{self.after.stage}"] if self.after else [])])


def cases_of(table):
    return [
        Case(engine, engine in slow.split(), *rest)
        for in_ci, slow, *rest in table
        for engine in f"{in_ci} {slow}".split()
    ]


def chained(cases):
    last = {}
    for case in cases:
        last[case.engine] = replace(case, after=last.get(case.engine))
        yield last[case.engine]


ALL = {str(case): case for case in [*cases_of(EXACT), *chained(cases_of(CHAIN)), *cases_of(LOSSY)]}


def parameters(*, lossy):
    cases = (case for case in ALL.values() if bool(case.tolerance) == lossy)
    return [pytest.param(case, id=str(case), marks=[pytest.mark.slow] * case.slow) for case in cases]


@pytest.fixture(scope="module")
def planned(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("engines"), assets)

    @cache
    def planned(name):
        case = ALL[name]
        changes = stage_changes(case.stage, assets)
        changes |= {"init_from": str(planned(str(case.after)).run.path)} if case.after else {}
        # No profile can ask for some of the layers. The planner comes to that when memory is short.
        some = SOME if SOME.items() <= case.settings.items() else {}
        usual = {} if AUTO.items() <= case.settings.items() else FIXED | BY_2
        settings = {"optimizer": "sgd"} | usual | ENGINES[case.engine] | case.settings | (some and KEPT)
        return project.plan_alike(project.stage(name, **changes), **settings).changed(**some)

    return lambda case: planned(str(case))


@pytest.fixture(scope="module")
def trained(planned, request):
    """Gives a case's plan once it has run. The selected cases that can share a launch run together."""
    selected = {str(given["case"]) for given in selected_parameters(request)}
    for name, case in reversed(ALL.items()):
        if name in selected and case.after:
            selected.add(str(case.after))

    def kind(case):
        return ENGINES[case.engine]["devices"], ENGINES[case.engine]["zero_stage"] > 0

    @cache
    def launch(group):
        return launch_together(
            [planned(case) for name, case in ALL.items() if kind(case) == group and name in selected]
        )

    def finished(case):
        output, plan = launch(kind(case)), planned(case)
        assert plan.run.finished, output
        return plan

    return finished


def way_of(plan):
    """Its settings, but for those that depend on the sizes of the model and the machine, or that need a GPU."""
    return plan.model_dump(include=set(Settings.model_fields) - {"device", "flash_attention"}) | {
        "world_size": min(plan.world_size, 2),
        "gradient_checkpointing": {0: "none", 1: "all"}.get(plan.gradient_checkpointing, "some"),
        "layer_streaming": bool(plan.layer_streaming),
        "micro_batch_size": "auto" if plan.budget else "fixed",
    }


def test_ci_trains_what_the_planner_chooses_for_7b_on_every_shipped_profile(planned, tmp_path):
    # The memory of `cpu` would be that of the machine at hand.
    profiles = [
        load_profile(str(path), ["profile.memory=64GiB"] * (path.stem == "cpu"))
        for path in sorted((REPOSITORY / "profiles").iterdir())
    ]
    plans = plan_on_profiles(load_stage(stage_for(tmp_path, "Vicuna-7B"), need_data=False), profiles, no_data=True)
    assert {plan.fits for plan in plans} == {True}
    in_ci = [way_of(planned(case)) for case in ALL.values() if not case.slow]
    assert {plan.profile: way_of(plan) for plan in plans if way_of(plan) not in in_ci} == {}


@pytest.mark.parametrize("case", parameters(lossy=False))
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


@pytest.mark.parametrize("case", parameters(lossy=True))
def test_lossy_settings_follow_the_plain_loop(trained, case):
    plan = trained(case)
    start, expected = plain_loop(plan)
    weights = final_weights(plan.run.path)

    assert {value.dtype for value in weights.values()} == {torch.float32}
    miss = distance(weights, expected.weights) / distance(expected.weights, start)
    assert_same_norms(plan, expected.norms)
    assert miss < case.tolerance
    assert miss > AS_EXACT_AS_FP32, "as exact as fp32, so the setting was not applied"
    assert [line["loss"] for line in log_lines(plan.run.path)] == pytest.approx(expected.losses, rel=0.02)
    assert not log_lines(plan.run.path, "overflow")
