"""`lowres estimate`"""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal, cast

import typer

from lowres.cli.output import print_table
from lowres.config.gpus import find_gpu
from lowres.config.limits import LIMITS, MAX_TRACED_EXAMPLES, MAX_TRACED_TOKENS, require_at_most
from lowres.config.loading import model_name_or_folder
from lowres.config.settings import Dtype, Quantization, Settings, ZeroStage, conflict
from lowres.config.sizes import format_bytes, format_duration, format_duration_range
from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.files.locations import absolute


def estimate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name, or a folder with config.json.")],
    batch_size: Annotated[int, typer.Option(min=1, help="Examples on each device.")] = 1,
    seq_len: Annotated[int, typer.Option(min=1, help="Text tokens; for Whisper, labels.")] = 256,
    dtype: Annotated[Dtype, typer.Option(help="The dtype of the weights.")] = "bf16",
    autocast: Annotated[Literal["none", "bf16", "fp16"], typer.Option()] = "none",
    lora_rank: Annotated[int | None, typer.Option(min=1, help="Without it, all weights train.")] = None,
    lora_targets: Annotated[
        str | None, typer.Option(metavar="A,B", help="Or all-linear. By default, peft's for the model.")
    ] = None,
    lora_dropout: Annotated[float, typer.Option(min=0, max=0.99)] = 0.0,
    quantization: Annotated[Quantization, typer.Option()] = "none",
    gradient_checkpointing: Annotated[bool, typer.Option("--gradient-checkpointing")] = False,
    devices: Annotated[int, typer.Option(min=1)] = 1,
    zero_stage: Annotated[int, typer.Option(min=0, max=3)] = 0,
    gpu: Annotated[str, typer.Option(help="A known GPU model; it decides speed and kernels.")] = "a100-80g",
    steps: Annotated[int, typer.Option(min=1, help="The steps that the time is for.")] = 1000,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Estimate each device's peak tensor memory, the speed and the disk for plain transformers + peft with AdamW."""
    if not lora_rank and (lora_targets or lora_dropout or quantization != "none"):
        raise LowresError("--lora-targets, --lora-dropout and --quantization go with LoRA", fix="add --lora-rank")
    require_at_most(LIMITS["lora.rank"], lora_rank or 0, "--lora-rank")
    require_at_most(LIMITS["devices"] * LIMITS["nodes"], devices, "--devices")
    require_at_most(MAX_TRACED_EXAMPLES, batch_size, "--batch-size")
    require_at_most(MAX_TRACED_TOKENS, batch_size * seq_len, "--batch-size x --seq-len")
    require_at_most(LIMITS["max_steps"], steps, "--steps")
    settings = Settings(
        device="cuda",
        world_size=devices,
        dtype=dtype,
        tuning="lora" if lora_rank else "full",
        quantization=quantization,
        zero_stage=cast(ZeroStage, zero_stage),
        gradient_checkpointing=float(gradient_checkpointing),
        micro_batch_size=batch_size,
    )
    card = find_gpu(gpu)
    if problem := conflict(settings, card):
        raise problem
    targets = [name.strip() for name in (lora_targets or "").split(",") if name.strip()]
    lora = LoraSpec(rank=lora_rank, dropout=lora_dropout, targets=targets or None) if lora_rank else None
    name = model_name_or_folder(model, absolute("."))

    from lowres.models.pretrained import silence_transformers
    from lowres.models.stock import StockModel
    from lowres.plan.estimate import disk_bytes, estimate_step
    from lowres.plan.speed import time_range

    silence_transformers()
    stock = StockModel(name)
    batch = partial(stock.blank_batch, seq_len, settings)
    result = estimate_step(
        stock.meta_model(settings, lora), batch, settings, "fp32" if autocast == "none" else autocast, card
    )
    tokens, seconds = batch_size * seq_len * devices, result.step_seconds
    shortest, longest = time_range(seconds, card)
    disk = disk_bytes(result, settings, stock.stored_dtype.itemsize)
    if as_json:
        speed = {
            "tokens_per_second": tokens / seconds,
            "low_tokens_per_second": tokens / longest,
            "high_tokens_per_second": tokens / shortest,
        }
        time = {"seconds": steps * seconds, "low_seconds": steps * shortest, "high_seconds": steps * longest}
        print(json.dumps(asdict(result) | speed | {"time": time, "disk_bytes": disk}))
        return
    rows = [[part, format_bytes(size)] for part, size in result.parts.items()]
    print_table(["peak", format_bytes(result.peak_bytes)], rows)
    print(f"{result.trainable:,} of {result.total:,} parameters train. The CUDA context and fragmentation come on top.")
    rates = f"{_rate(tokens / seconds)} tokens/s ({_rate(tokens / longest)} to {_rate(tokens / shortest)})"
    print(f"Speed: {rates} on {devices} x {card.name}, or {format_duration(seconds)} a step.")
    print(f"Time: {format_duration_range(steps * shortest, steps * longest)} for {steps:,} step{'s' * (steps > 1)}.")
    print(f"Disk: {format_bytes(disk)} for the model, the trained weights and the checkpoints.")


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
