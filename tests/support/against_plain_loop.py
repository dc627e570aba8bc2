"""Kinds of stage to train, and what the oracle makes of a finished plan."""

import pytest
import torch
from transformers import BitsAndBytesConfig

from lowres.models.lora import by_stored_name
from lowres.tasks.registry import reopen_task
from tests.support import codec_oracle, oracle, tiny_whisper
from tests.support.project import final_weights, log_lines, merged

STAGES = {
    "lora": {},
    "clipped": {"max_grad_norm": 0.5, "weight_decay": 0.1, "schedule": "cosine", "seed": 7},
    "gentle": {"learning_rate": 1e-3, "max_grad_norm": 1.0, "weight_decay": 0.1},
    "trim-linear": {"train": ["projector"], "model": {"encoder_window": "trim", "projector": {"type": "linear"}}},
    "wav2vec2-qformer-gpt2": {"encoder": "wav2vec2", "llm": "gpt2", "model": {"projector": {"type": "qformer"}}},
    "wavlm-gpt2": {"encoder": "wavlm", "llm": "gpt2"},
    "deep": {"llm": "deep", "learning_rate": 0.03},
    "llm-only": {"train": ["llm"]},
    "questions": {"data": {"train": "questions.jsonl"}},
    "chats": {"data": {"train": "chats.jsonl"}},
    "grouped": {"data": {"train": "questions.jsonl", "group_by_audio": True}},
}
BOTH = {"train": ["encoder", "decoder"]}
WHISPER_STAGES = {
    "whisper-decoder": STAGES["clipped"],
    "whisper-both": STAGES["clipped"] | BOTH | {"encoder_lora": {"rank": 4, "dropout": 0.0}},
    "whisper-whole-encoder": STAGES["clipped"] | BOTH,
}
CODEC_STAGES = {
    "codec": STAGES["clipped"] | {"llm": "deep", "learning_rate": 0.2, "max_grad_norm": 0.2},
    "codec-gpt2": {"llm": "gpt2"},
}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# The relative error allowed in a gradient's norm: that of the dtype, plus that of the quantization. Each is about
# twice the worst that was measured, or more. In fp32 the 8-bit optimizers set it, by what they make of later steps.
NORM_TOLERANCES = {"fp32": 0.005, "fp16": 0.005, "bf16": 0.08, "none": 0, "int8": 0.03, "nf4": 0.08}


def stage_changes(kind, assets):
    kinds = STAGES | {name: codec_oracle.keys(assets) | it for name, it in CODEC_STAGES.items()}
    own = kinds[kind] if kind in kinds else tiny_whisper.keys(assets / tiny_whisper.FOLDER) | WHISPER_STAGES[kind]
    changes = merged({"data": {"train": "train.jsonl", "eval": str(assets / "eval.jsonl")}}, own)
    changes["data"]["train"] = str(assets / changes["data"]["train"])
    return changes


def plain_loop(plan):
    """The weights at the start, and the oracle's result from there."""
    plain = plan.model_copy(update={"device": "cpu", "zero_stage": 0, "dtype": "fp32", "quantization": "none"})
    plain = plain.reset("layer_streaming")
    model = reopen_task(plan.stage, plan.record).build(plain, torch.device("cpu"))
    start = {
        name: value.detach()
        for name, value in by_stored_name(model).items()
        if value.requires_grad or name.startswith("projector.")
    }
    start |= final_weights(plan.parent.path) if plan.parent else {}
    quantization = {"none": None, "int8": {"load_in_8bit": True}, "nf4": NF4}[plan.quantization]
    return start, (tiny_whisper if plan.record.labels else codec_oracle if plan.stage.model.codec else oracle).train(
        plan.stage,
        start,
        tuning=plan.tuning,
        optimizer="sgd" if plan.optimizer == "sgd" else "adamw",
        quantization=quantization and BitsAndBytesConfig(**quantization),
    )


def distance(these, those):
    return torch.cat([(value - those[name]).flatten() for name, value in these.items()]).norm().item()


def assert_same_norms(plan, expected):
    """Clipping and Adam both hide a gradient of the wrong size from the weights."""
    found = [line["grad_norm"] for line in log_lines(plan.run.path)]
    allowed = NORM_TOLERANCES[plan.dtype] + NORM_TOLERANCES[plan.quantization]
    assert found == pytest.approx(expected, rel=allowed), f"gradient norms of {found}, and the plain loop's {expected}"
