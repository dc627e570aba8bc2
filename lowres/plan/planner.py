"""From a stage and a profile to a plan, with no GPU and no weights."""

from collections.abc import Iterator
from pathlib import Path

import torch

from lowres.config.loading import ProfileFile
from lowres.config.run_folder import ModelRecord
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data import index
from lowres.data.batching import count_steps
from lowres.data.index import CheckedData
from lowres.models.tensor_names import by_stored_name, require_match
from lowres.plan.lineage import Outcome, changes_from_parent, lora_in_use, what_is_learnt
from lowres.plan.plan import Memory, ParameterCounts, Plan, PlannedData
from lowres.tasks.audio_llm import AudioLlmTask


def make_plan(stage: Stage, source: ProfileFile, parent: Outcome | None, *, rehearse: bool) -> tuple[Plan, Outcome]:
    settings = source.profile.choices()[0]
    notes = []
    if rehearse and settings.device != "cpu":
        notes.append(
            f"this is a rehearsal of `{source.name}` on the CPU, in fp32 where the profile has {settings.dtype}"
        )
        settings = settings.model_copy(update={"device": "cpu", "dtype": "fp32"})

    task = AudioLlmTask(stage, lora_in_use(stage, settings.tuning, parent))
    model = task.build(settings, torch.device("meta"))
    parameters = by_stored_name(model)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter.requires_grad}
    if parent:
        require_match(parent.shapes, model, "`init_from`")
        notes += changes_from_parent(stage, settings, parent)
        shapes |= parent.shapes

    train_data = task.read(Path(stage.data.train))
    eval_data = task.read(Path(stage.data.eval)) if stage.data.eval else None
    steps = count_steps(stage, train_data.table.num_rows)
    notes += train_data.notes + (eval_data.notes if eval_data else [])
    notes += _surprises(stage, settings, steps)

    lora = task.blueprint.lora
    record = ModelRecord(
        model=stage.model,
        lora=lora,
        dtype=settings.dtype,
        quantization=settings.quantization,
        prompt=stage.data.prompt,
        max_tokens=stage.data.max_tokens,
        learnt=what_is_learnt(stage, settings.tuning, lora, train_data.fingerprint, parent),
    )
    plan = Plan(
        **settings.model_dump(),
        profile=source.name,
        parameters=ParameterCounts(
            trainable=sum(parameter.numel() for parameter in parameters.values() if parameter.requires_grad),
            total=sum(parameter.numel() for parameter in parameters.values()),
        ),
        memory=Memory(available_bytes=source.profile.memory_bytes),
        steps=steps,
        train_data=_stored(train_data),
        eval_data=_stored(eval_data) if eval_data else None,
        notes=notes,
        stage=stage,
        record=record,
    )
    return plan, Outcome(record, shapes)


def _stored(data: CheckedData) -> PlannedData:
    return PlannedData(index=str(index.store(data.table)), examples=data.table.num_rows)


def _surprises(stage: Stage, settings: Settings, steps: int) -> Iterator[str]:
    if settings.quantization != "none":
        yield f"the frozen LLM is quantized to {settings.quantization}, which is lossy"
    if "8bit" in settings.optimizer:
        yield f"{settings.optimizer} keeps the optimizer's state in 8 bits, which is lossy"
    if "projector" not in stage.train and not stage.init_from:
        yield "the projector is random and stays frozen; add it to `train`, or set `init_from`"
    if stage.max_steps and stage.epochs:
        yield "`max_steps` is set, so `epochs` is ignored"
    if stage.warmup_steps > steps:
        yield f"the stage ends at step {steps}, inside its warm-up, so it never reaches `learning_rate`"
    if stage.save_steps:
        yield "`save_steps` has no effect in this version: weights are saved when the stage ends"
