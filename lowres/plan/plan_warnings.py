"""Notes on what a plan will do that its user may not expect."""

from collections.abc import Iterator

from lowres.config.settings import Settings
from lowres.config.stage import ModelPart, Stage


def plan_warnings(stage: Stage, settings: Settings, steps: int | None, random_parts: list[ModelPart]) -> Iterator[str]:
    if settings.quantization != "none":
        yield f"the frozen LLM is quantized to {settings.quantization}, which is lossy"
        if "projector" in random_parts:
            yield (
                "warning: an untrained projector meets a quantized LLM, and may learn poorly; "
                "if you can, train the projector unquantized first and start from that run with `init_from`"
            )
    if "8bit" in settings.optimizer:
        yield f"{settings.optimizer} keeps the optimizer's state in 8 bits, which is lossy"
    for part in random_parts:
        if part == "encoder" and part in stage.train and stage.encoder_lora:
            yield "warning: the encoder is random, and only its adapters learn; drop `encoder_lora` or set `init_from`"
        if part not in stage.train:
            yield f"warning: the {part} is random and stays frozen; add it to `train`, or set `init_from`"
    if stage.encoder_lora and "encoder" not in stage.train:
        yield "`encoder_lora` is ignored, since `train` does not list the encoder"
    if stage.eval.steps and not stage.data.eval:
        yield "`eval.steps` is ignored, since there is no `data.eval`"
    if settings.zero_stage == 3 and stage.data.eval and stage.eval.from_answers:
        yield "ZeRO-3 gathers every weight for each token of an answer; `eval.metrics: [loss]` is much quicker"
    if stage.max_steps and stage.epochs:
        yield "`max_steps` is set, so `epochs` is ignored"
    if steps and stage.warmup_steps > steps:
        yield f"the stage ends at step {steps}, inside its warm-up, so it never reaches `learning_rate`"
