"""One GPU against the plain loop on the CPU. The GPU is simulated, unless pytest is given --cuda."""

import pytest
import torch

from scripts.model_shapes import llama, save_random_model
from tests.support import tiny
from tests.support.against_plain_loop import assert_same_norms, distance, plain_loop, stage_changes
from tests.support.on_gpu import gpu_profile, launch_on
from tests.support.project import Project, final_weights, log_lines
from tests.support.selection import selected_parameters

NEEDS_CUDA = pytest.mark.skipif("not config.getoption('--cuda')", reason="DeepSpeed needs --cuda and a real GPU")
FP32 = 1e-4
# The kind of stage, its settings, and the share of the plain loop's movement by which it may miss it.
WAYS = [
    ("lora", {}, FP32),
    ("lora", {"gradient_checkpointing": True, "tuning": "full"}, FP32),
    ("grouped", {"micro_batch_size": "auto"}, FP32),
    ("questions", {"encoder_cache": False, "packing": False}, FP32),
    ("chats", {}, FP32),
    ("wav2vec2-qformer-gpt2", {}, FP32),
    ("gentle", {"optimizer": "adamw"}, 10 * FP32),
    ("gentle", {"optimizer": "adamw_8bit"}, 0.1),
    ("clipped", {"dtype": "bf16"}, 0.1),
    ("clipped", {"dtype": "fp16"}, 0.02),
    ("grouped", {"dtype": "bf16", "encoder_cache": False}, 0.1),
    ("chats", {"dtype": "bf16", "tuning": "full", "gradient_checkpointing": True}, 0.1),
    ("trim-linear", {"dtype": "fp16", "encoder_cache": False}, 0.02),
    ("clipped", {"dtype": "bf16", "quantization": "nf4"}, 0.1),
    ("whisper-decoder", {"dtype": "bf16"}, 0.1),
    ("whisper-whole-encoder", {"dtype": "fp16", "tuning": "full", "gradient_checkpointing": True}, 0.02),
    ("codec", {"dtype": "bf16"}, 0.1),
]
STREAMED = [
    ("codec", {"layer_streaming": True, "quantization": "nf4"}, FP32),
    ("whisper-both", {"layer_streaming": True, "quantization": "nf4"}, FP32),
    ("deep", {"layer_streaming": True, "encoder_cache": False}, FP32),
    ("deep", {"layer_streaming": True, "quantization": "nf4", "gradient_checkpointing": True}, FP32),
]
UNSHARDED = [
    ("whisper-both", {"dtype": "bf16", "selective_checkpointing": True}, 0.1),
    ("grouped", {"selective_checkpointing": True}, FP32),
    ("clipped", {"dtype": "fp16", "quantization": "nf4", "selective_checkpointing": True}, 0.1),
    ("clipped", {"dtype": "bf16", "quantization": "int8", "selective_checkpointing": True}, 0.15),
    ("clipped", {"dtype": "fp16", "quantization": "int8", "gradient_checkpointing": True}, 0.15),
]
OFFLOADED = [
    ("gentle", {"optimizer": "adamw", "zero_stage": 2, "offload": "optimizer"}, 10 * FP32),
    ("gentle", {"optimizer": "adamw_8bit", "zero_stage": 2, "offload": "optimizer"}, 0.1),
    ("clipped", {"dtype": "bf16", "zero_stage": 2, "offload": "optimizer"}, 0.1),
    ("clipped", {"dtype": "fp16", "zero_stage": 3, "offload": "optimizer"}, 0.02),
    ("clipped", {"zero_stage": 3, "offload": "parameters"}, FP32),
    ("clipped", {"dtype": "bf16", "zero_stage": 3, "offload": "parameters", "quantization": "nf4"}, 0.1),
]
CASES = {
    "-".join([kind, *(f"{key}={value}" for key, value in settings.items())]): (kind, settings, tolerance)
    for kind, settings, tolerance in [
        *((kind, {"zero_stage": zero} | way, miss) for zero in (0, 2, 3) for kind, way, miss in WAYS),
        *((kind, {"zero_stage": zero} | way, miss) for zero in (0, 2) for kind, way, miss in UNSHARDED),
        *OFFLOADED,
        *STREAMED,
    ]
}
MOVES = {
    "cpu-to-cuda": ({"device": "cpu"}, {}),
    "zero3-to-one": ({"zero_stage": 3}, {}),
    "one-to-offloaded-zero2": ({}, {"zero_stage": 2, "offload": "optimizer"}),
}


def uses_deepspeed(name):
    return any(settings.get("zero_stage") for settings in (MOVES.get(name) or CASES[name][1:2]))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, gpu, request):
    project, real = Project(tmp_path_factory.mktemp("cuda"), assets), request.config.getoption("--cuda")
    selected = {given["name"] for given in selected_parameters(request)}
    cases, moves = (
        [name for name in names if name in selected and (real or not uses_deepspeed(name))] for names in (CASES, MOVES)
    )

    def plan(name, kind, settings):
        return project.plan_alike(project.stage(name, **stage_changes(kind, assets)), **gpu_profile(**settings))

    plans = {name: plan(name, *CASES[name][:2]) for name in cases}
    begun, ended = (
        {name: plan(name, "gentle", {"optimizer": "adamw"} | MOVES[name][half]) for name in moves} for half in (0, 1)
    )
    extras = {name: {"pause_after": 2} for name in moves}
    if selected & {"short", "short-probed"}:
        plans |= plans_to_run_out(project, layers=40 if real else 2)
        extras |= {name: {"cap": cap_for(plans["short"])} for name in ("short", "short-probed")}
    checks = dict.fromkeys(plans, launch_on(gpu, [*begun.values(), *plans.values()], extras))
    checks |= dict.fromkeys(ended, launch_on(gpu, list(ended.values())) if ended else None)
    return lambda name: checks[name]((plans | ended)[name])


def plans_to_run_out(project, layers):
    """A real card needs enough layers for the activations to dwarf its allocator's blocks."""
    llm = save_random_model(project.folder / "deep", llama(64, 128, layers, 4, 2, 320))
    rows = [{"audio": str(project.assets / f"{at % 11}.wav"), "prompt": "", "response": "b " * 200} for at in range(64)]
    rows = [row | {"prompt": " ".join(f"{at:06b}").translate({48: "a", 49: "b"})} for at, row in enumerate(rows)]
    data = {"train": str(tiny.write_rows(project.folder / "long.jsonl", rows)), "max_tokens": 500}
    settings = gpu_profile(micro_batch_size="auto", gradient_checkpointing=False)
    plans = {
        name: project.plan_alike(project.stage(name, llm=llm, data=data, batch_size=64, max_steps=2), **settings)
        for name in ("roomy", "short", "short-probed")
    }
    return plans | {"short": plans["short"].changed(probes=[])}


def cap_for(plan):
    """Half of the activations, and the workspaces that cuBLAS takes from the allocator on an H100."""
    return f"{(plan.memory.phases['training'] - plan.memory.parts['activations'] // 2) // 2**10 + 2 * 32 * 2**10}KiB"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[NEEDS_CUDA] * uses_deepspeed(name)) for name in [*CASES, *MOVES]]
)
def test_follows_the_plain_loop(runs, name):
    plan, tolerance = runs(name), CASES[name][2] if name in CASES else 10 * FP32
    start, expected = plain_loop(plan)
    miss = distance(final_weights(plan.run.path), expected.weights) / distance(expected.weights, start)
    print(f"{name} misses by {miss:.1e}")
    assert miss < tolerance
    assert log_lines(plan.run.path)[0]["grad_norm"] == pytest.approx(expected.norms[0], rel=tolerance)
    assert_same_norms(plan, expected.norms)
    assert len(log_lines(plan.run.path, "resume")) == (name in MOVES)
    assert [line["overlapped"] for line in log_lines(plan.run.path, "streaming")] == [True] * bool(plan.layer_streaming)


@pytest.mark.parametrize(("name", "event"), [("short", "oom"), ("short-probed", "budget")])
def test_the_allocators_own_out_of_memory_is_survived(runs, name, event):
    run, roomy = runs(name).run.path, runs("roomy").run.path
    assert log_lines(run, event)
    assert not log_lines(roomy, "oom")
    assert log_lines(run, "memory")[0]["measured_bytes"] < log_lines(roomy, "memory")[0]["measured_bytes"]
    torch.testing.assert_close(final_weights(run), final_weights(roomy), rtol=0, atol=1e-5)
