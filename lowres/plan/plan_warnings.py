"""Warnings about effects of a plan that the user may not expect."""

from collections.abc import Iterator

from lowres.config.settings import Settings
from lowres.config.stage import Stage


def plan_warnings(stage: Stage, settings: Settings, steps: int | None) -> Iterator[str]:
    if settings.quantization != "none":
        yield f"the frozen LLM is quantized to {settings.quantization}, which is lossy"
    if settings.optimizer_spec.eight_bit:
        yield f"{settings.optimizer} keeps the optimizer's state in 8 bits, which is lossy"
    if stage.eval.steps and not stage.data.eval:
        yield "`eval.steps` is ignored, since there is no `data.eval`"
    if stage.max_steps and stage.epochs:
        yield "`max_steps` is set, so `epochs` is ignored"
    if steps and stage.warmup_steps > steps:
        yield f"the stage ends at step {steps}, inside its warm-up, so it never reaches `learning_rate`"
