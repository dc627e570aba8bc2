"""A tiny model of each family, and what its stock class learns from the same rows."""

from pathlib import Path

import torch

from lowres.models.lora import by_stored_name
from lowres.tasks.audio_llm.task import AudioLlmTask
from tests.support import ltu_reference, native_models, oracle, replicas, tiny

NATIVE = list(native_models.CLASSES)
MERGED_ONLY = "qwen3_asr_original", "granite_speech_3"  # peft could not load their adapters
COMPOSED = ["whisper", "wav2vec2"]
ALL_PARTS = {"train": ["encoder", "projector", "llm"], "learning_rates": {"encoder": 0.03, "llm": 0.2}}
MAX_TOKENS = 80


def three_rows(assets):
    return [
        {"audio": str(assets / f"{clip}.wav"), "prompt": tiny.PROMPTS[at], "response": tiny.RESPONSES[at], "input": ""}
        for at, clip in enumerate([3, 0, 3])
    ]


def save_model(family, folder):
    """Returns the stage keys that name it."""
    if family in NATIVE:
        saved = replicas.save(family, folder / family)
        return {"model": {"pretrained": str(saved), "encoder": None, "llm": None, "projector": {"stack": 5}}}
    if family in COMPOSED:
        return {"encoder": family}
    torch.save(ltu_reference.checkpoint(family), folder / f"{family}.bin")
    model = {"architecture": family, "projector": {"stack": 5}} | ({"encoder": None} if family == "ltu" else {})
    return {"model": model, "init_from": f"{family}.bin", "max_steps": 1}


def trained_stock(plan, family, rows, folder=None):
    """With the loss and the gradient norm of each step. `folder` has the model, if the stage names it on a Hub."""
    stage = plan.stage
    if not stage.model.architecture:
        model = AudioLlmTask.of(stage, plan.record).build(plan.changed(zero_stage=0, dtype="fp32"), torch.device("cpu"))
        start = {name: value.detach() for name, value in by_stored_name(model).items() if value.requires_grad}
        stock = (
            native_models.Stock(family, folder or Path(stage.model.pretrained), start, stage.lora.alpha)
            if family in NATIVE
            else oracle.WithEncoder(stage, start)
        )
    else:
        stock = ltu_reference.Reference(stage, ltu_reference.checkpoint(family))
    rates = {part: getattr(stage.learning_rates, part) or stage.learning_rate for part in stage.train}
    for name, value in stock.parameters.items():
        value.requires_grad_(name.partition(".")[0] in rates)
    learning = {name: value for name, value in stock.parameters.items() if value.requires_grad}
    losses, norms = [], []
    for _ in range(stage.max_steps):
        totals, counts = zip(*map(stock.summed_loss, rows), strict=True)
        losses.append(sum(totals) / sum(counts))
        gradients = torch.autograd.grad(losses[-1], list(learning.values()), materialize_grads=True)
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        for (name, value), gradient in zip(learning.items(), gradients, strict=True):
            value.data -= rates[name.partition(".")[0]] * gradient
        for part in stage.train:
            moved = max(it.abs().max() for name, it in zip(learning, gradients, strict=True) if name.startswith(part))
            assert moved * rates[part] > 1e-4, f"the {part} hardly moves, so agreeing within 1e-5 shows nothing"
    return stock, [loss.item() for loss in losses], norms
