"""The learning rate of each step."""

import math

from lowres.config.stage import Stage


def learning_rate(stage: Stage, step: int, steps: int) -> float:
    """`step` counts from 1. No step gets a rate of zero, which would waste its examples."""
    if step <= stage.warmup_steps:
        return stage.learning_rate * step / stage.warmup_steps
    progress = (step - 1 - stage.warmup_steps) / (steps - stage.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return stage.learning_rate * share[stage.schedule]
