"""One GPU against the plain loop on the CPU: `pytest --cuda tests/test_cuda.py`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import tiny
from tests.support.against_plain_loop import distance, plain_loop, stage_changes
from tests.support.many_plans import launch_together
from tests.support.project import Project, final_weights, log_lines

pytestmark = pytest.mark.skipif("not config.getoption('--cuda')", reason="needs --cuda and a GPU")

GPU = {"device": "cuda", "gpu": "rtx3090", "optimizer": "sgd", "micro_batch_size": 3}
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
    ("clipped", {"dtype": "bf16", "quantization": "nf4"}, 0.1),
]
UNSHARDED = [
    ("grouped", {"selective_checkpointing": True}, FP32),
    ("clipped", {"dtype": "bf16", "quantization": "nf4", "selective_checkpointing": True}, 0.1),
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
    ]
}
MOVES = {
    "cpu-to-cuda": ({"device": "cpu"}, {}),
    "zero3-to-one": ({"zero_stage": 3}, {}),
    "one-to-offloaded-zero2": ({}, {"zero_stage": 2, "offload": "optimizer"}),
}


def launch_side_by_side(plans, extras=None, each=8):
    kinds = {(plan.device, plan.zero_stage > 0) for plan in plans}
    groups = [[plan for plan in plans if (plan.device, plan.zero_stage > 0) == kind] for kind in kinds]
    parts = [group[at : at + each] for group in groups for at in range(0, len(group), each)]
    with ThreadPoolExecutor(len(parts)) as threads:
        outputs = threads.map(lambda part: launch_together(part, extras=extras), parts)
    return {plan.run.path.name: output for part, output in zip(parts, outputs, strict=True) for plan in part}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("cuda"), assets)

    def plan(name, kind, settings):
        return project.plan(project.stage(name, **stage_changes(kind, assets)), **GPU | settings)

    plans = {name: plan(name, kind, settings) for name, (kind, settings, _) in CASES.items()}
    begun, ended = (
        {name: plan(name, "gentle", {"optimizer": "adamw"} | pair[half]) for name, pair in MOVES.items()}
        for half in (0, 1)
    )
    # Enough long rows for their activations to dwarf the allocator's blocks and cuBLAS's workspace.
    rows = [{"audio": str(assets / f"{at % 11}.wav"), "prompt": f"{at}", "response": "low " * 100} for at in range(400)]
    data = {"train": str(tiny.write_rows(project.folder / "long.jsonl", rows)), "max_tokens": 500}
    for name in ("roomy", "short", "short-probed"):
        stage = project.stage(name, data=data, batch_size=400, max_steps=2)
        plans[name] = project.plan(stage, **GPU | {"micro_batch_size": "auto", "gradient_checkpointing": False})
    plans["short"] = plans["short"].changed(probes=[])
    cap = {"cap": f"{plans['short'].memory.phases['training'] // 2048}KiB"}
    extras = {name: {"pause_after": 2} for name in MOVES} | {"short": cap, "short-probed": cap}
    outputs = launch_side_by_side([*begun.values(), *plans.values()], extras)
    outputs |= launch_side_by_side(list(ended.values()))

    def finished(name):
        plan = (plans | ended)[name]
        error = plan.run.path / "error.txt"
        assert plan.run.finished, error.read_text() if error.exists() else outputs[name]
        return plan

    return finished


@pytest.mark.parametrize("name", [*CASES, *MOVES])
def test_follows_the_plain_loop(runs, name):
    plan = runs(name)
    start, expected = plain_loop(plan)
    miss = distance(final_weights(plan.run.path), expected.weights) / distance(expected.weights, start)
    print(f"{name} misses by {miss:.1e}")
    assert miss < (CASES[name][2] if name in CASES else 10 * FP32)
    assert len(log_lines(plan.run.path, "resume")) == (name in MOVES)


@pytest.mark.parametrize(("name", "event"), [("short", "oom"), ("short-probed", "budget")])
def test_the_allocators_own_out_of_memory_is_survived(runs, name, event):
    run, roomy = runs(name).run.path, runs("roomy").run.path
    assert log_lines(run, event)
    torch.testing.assert_close(final_weights(run), final_weights(roomy), rtol=0, atol=1e-5)
