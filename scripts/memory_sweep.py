"""Compare predicted memory with real training runs on the CPU, over a seeded sweep of shapes and settings.

python -m scripts.memory_sweep [CASES_FOR_EACH_ENGINE] [SEED]
"""

import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from lowres.config.loading import load_profile, load_stage
from lowres.launch.planning import plan_stages
from lowres.models.pretrained import silence_transformers
from lowres.plan.plan import Plan
from scripts.model_shapes import llama, save_random_model, save_rows, save_stage, whisper
from tests.support.many_plans import launch_together

ENGINES = {"one process": (1, 0), "DDP": (2, 0), "ZeRO-1": (2, 1), "ZeRO-2": (2, 2), "ZeRO-3": (2, 3)}


def random_plan(folder: Path, chance: random.Random, devices: int, zero_stage: int) -> Plan:
    pick = chance.choice
    dtype = pick(["fp32", "fp32", "fp32", "bf16", "fp16"])
    width, layers, vocabulary = pick([192, 256, 384]), pick([3, 5, 8]), pick([500, 4000])
    if dtype != "fp32":  # most CPUs emulate half precision, very slowly
        width, vocabulary = 128, 500
    llm = llama(width, pick([2, 4]) * width, layers, 4, pick([2, 4]), vocabulary)
    llm |= pick([{}, {"model_type": "qwen2", "tie_word_embeddings": True}])
    gpt2 = {"model_type": "gpt2", "n_embd": width, "n_layer": layers, "n_head": 4, "vocab_size": vocabulary}
    small_whisper = whisper(pick([32, 64]), pick([2, 5]), 2, max_source_positions=200, vocab_size=8, pad_token_id=0)
    wav2vec2 = {"model_type": "wav2vec2", "hidden_size": 48, "num_hidden_layers": 4, "intermediate_size": 96}
    encoder = pick([small_whisper, small_whisper, wav2vec2 | {"conv_dim": [16] * 7}])
    micro_batch, tuning = pick([1, 2, 4]), pick(["lora", "lora", "full"])
    stage = save_stage(
        folder.with_suffix(".yaml"),
        save_random_model(folder / "encoder", encoder),
        save_random_model(folder / "llm", pick([llm, llm, llm, gpt2])),
        model={"encoder_window": pick(["full", "trim"]), "projector": {"type": pick(["linear", "mlp", "qformer"])}},
        train=pick([["projector"], ["projector", "llm"], ["projector", "llm"]]),
        lora={"rank": pick([4, 32]), "dropout": pick([0.0, 0.1])},
        data={"train": str(save_rows(folder, 16, pick([1, 2, 4]), pick([16, 48, 96]))), "max_seconds": 4},
        batch_size=2 * micro_batch * devices,
        max_steps=2,
    )
    settings = {
        "devices": devices,
        "zero_stage": zero_stage,
        "tuning": tuning,
        "micro_batch_size": micro_batch,
        "dtype": dtype,
        "gradient_checkpointing": pick(["true", "false"]),
        "optimizer": pick(["adamw", "adamw", "sgd"]),
        "quantization": "none"
        if tuning == "full"
        else pick(["none", "none", "nf4", "nf4" if zero_stage == 3 else "int8"]),
        "offload": pick(["none", "none", "optimizer"]) if zero_stage else "none",
        "encoder_cache": pick(["true", "true", "false"]),
        "packing": pick(["true", "true", "false"]),
        "selective_checkpointing": "false" if zero_stage == 3 else pick(["true", "false"]),
    }
    profile = load_profile("cpu", [f"profile.{key}={value}" for key, value in settings.items()])
    return plan_stages([load_stage(stage)], profile, rehearse=False, dry_run=False)[0].plan


def errors_of(folder: Path, engine: str, cases: int, seed: int) -> list[float]:
    """Return predicted / measured - 1 for each case. Measured is the peak of live tensors on any rank in two steps."""
    chance = random.Random(f"{seed} {engine}")
    plans = [random_plan(folder / f"case{number}", chance, *ENGINES[engine]) for number in range(cases)]
    output = launch_together(plans, {"LOWRES_MEMORY_CAP": "1TiB"})
    errors = []
    for plan in plans:
        if not plan.run.finished:
            sys.exit(output)
        (event,) = (line for line in map(json.loads, plan.run.metrics.open()) if line.get("event") == "memory")
        errors.append(event["predicted_bytes"] / event["measured_bytes"] - 1)
        trains = plan.tuning if "llm" in plan.stage.train else "projector"
        size = f"{event['measured_bytes'] / 2**20:.1f} MiB"
        print(f"{errors[-1]:+7.1%} of {size:>9}: {plan.run.path.name}, {trains}, {plan.summary}", file=sys.stderr)
    return errors


def main(cases: int = 10, seed: int = 4) -> None:
    silence_transformers()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Engine | Runs | Median error | Most under | Most over |\n|---|---|---|---|---|")
    for engine in ENGINES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            errors = errors_of(Path(folder), engine, cases, seed)
        median = statistics.median(map(abs, errors))
        print(f"| {engine} | {cases} | {median:.1%} | {min(errors):+.1%} | {max(errors):+.1%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
