"""From a stage and a profile to a plan, with no GPU and no weights."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from lowres.config.loading import ProfileFile
from lowres.config.profile import Profile
from lowres.config.settings import Settings, Tuning
from lowres.config.stage import ModelPart, Stage
from lowres.data.checking import CheckedData
from lowres.data.order import count_steps, epoch_length
from lowres.data.statistics import in_both, note_on_overlap
from lowres.plan.fitting import fit
from lowres.plan.plan import ParameterCounts, Plan, PlannedData
from lowres.plan.plan_warnings import plan_warnings
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload
from lowres.run.folder import ModelRecord
from lowres.run.lineage import (
    StageOutput,
    changes_from_parent,
    encoder_in_use,
    lora_in_use,
    require_match,
    what_is_learnt,
    without_quantization,
)
from lowres.tasks.protocol import changed_by_training
from lowres.tasks.registry import open_task

_META = torch.device("meta")


class Planner:
    """Plans one stage on any profile with this `tuning`. The profiles share its data check and its traces."""

    def __init__(self, stage: Stage, tuning: Tuning, parent: StageOutput | None, *, no_data: bool) -> None:
        self._stage = stage
        self._parent = parent
        self._task = open_task(stage, lora_in_use(stage, tuning, parent), encoder_in_use(stage, parent))
        self._traces = TraceCache(self._task)
        tensors = self._task.stored_tensors(self._task.build(Settings(device="cpu", tuning=tuning), _META))
        parameters = [tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
        self._counts = ParameterCounts(
            trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            total=sum(parameter.numel() for parameter in parameters),
        )
        self._shapes = {name: tuple(tensor.shape) for name, tensor in changed_by_training(tensors).items()}
        if parent:
            require_match(parent.shapes, tensors, "`init_from`")
            self._shapes |= parent.shapes
        self._train_data = None if no_data else _accepted(self._task.read("train"))
        self._eval_data = _accepted(self._task.read("eval")) if stage.data.eval and not no_data else None

    def plan(
        self, source: ProfileFile, *, rehearse: bool = False, with_advice: bool = True
    ) -> tuple[Plan, StageOutput]:
        stage, parent, train_data = self._stage, self._parent, self._train_data
        profile = without_quantization(source.profile, parent)
        fitted = fit(self._traces, profile, self._workload, with_advice=with_advice)
        notes = []
        if rehearse and profile.device != "cpu" and fitted.fits is not False:
            dtype = fitted.settings.dtype
            notes.append(f"this is a rehearsal of `{source.name}` on the CPU, in fp32 where the profile has {dtype}")
            fitted = fit(self._traces, _rehearsal(profile, fitted.settings), self._workload, with_advice=False)
        settings = fitted.settings

        steps = count_steps(stage, epoch_length(train_data.index)) if train_data else None
        data_notes = [note for data in (train_data, self._eval_data) if data for note in data.notes]
        notes += data_notes
        if train_data and self._eval_data and (shared := in_both(train_data.index, self._eval_data.index)):
            notes.append(note_on_overlap(shared))
        notes += [*self._task.notes(), *fitted.notes, *plan_warnings(stage, settings, steps, self._random_parts)]
        notes += changes_from_parent(stage, settings, parent) if parent else []
        if settings.shares_prefixes and not stage.data.group_by_audio and self._rows_per_clip >= 2:
            notes.append(
                f"a clip has {self._rows_per_clip:.1f} rows on average; "
                "with `data.group_by_audio: true` they would share a step, and the work on their audio"
            )
        lora = self._task.traits.lora
        record = ModelRecord(
            model=stage.model,
            lora=lora,
            encoder=self._task.traits.trained_encoder,
            dtype=settings.dtype,
            quantization=settings.quantization,
            prompt=stage.data.prompt,
            max_tokens=stage.data.max_tokens,
            learnt=what_is_learnt(stage, settings.tuning, lora, train_data.fingerprint if train_data else None, parent),
        )
        plan = Plan(
            **settings.model_dump(),
            profile=source.name,
            fits=fitted.fits,
            parameters=self._counts.model_copy(update={"cached": self._cached_parameters(settings)}),
            memory=fitted.account.memory,
            budget=fitted.account.budget,
            probes=fitted.account.probes,
            answers_at_a_time=max(1, fitted.account.answers_at_a_time),
            clips_at_a_time=fitted.account.clips_at_a_time,
            may_checkpoint=True in profile.gradient_checkpointing and self._traces.layers(settings) > 0,
            rejected=fitted.rejected,
            advice=fitted.advice,
            steps=steps,
            train_data=_stored(train_data),
            eval_data=_stored(self._eval_data),
            cache_bytes=self._cache_bytes(settings),
            notes=notes,
            data_notes=data_notes,
            stage=stage,
            record=record,
        )
        return plan, StageOutput(record, self._shapes)

    @property
    def _random_parts(self) -> list[ModelPart]:
        """When the stage begins."""
        random = self._task.traits.random_parts
        if self._parent is None:
            return list(random) if not self._stage.init_from else []
        return [
            part
            for part in random
            if not any(name.startswith(f"{part}.") and ".lora_" not in name for name in self._parent.shapes)
        ]

    def _cached_parameters(self, settings: Settings) -> int:
        cache = self._task.cache(settings)
        return sum(parameter.numel() for parameter in cache.build(_META).parameters()) if cache else 0

    def _cache_bytes(self, settings: Settings) -> int | None:
        cache = self._task.cache(settings)
        if cache is None or self._train_data is None:
            return None
        examples = (
            row for data in (self._train_data, self._eval_data) if data for row in data.index.one_of_each_group()
        )
        return sum(map(cache.count_bytes, cache.entries(examples)))

    @cached_property
    def _rows_per_clip(self) -> float:
        index = self._train_data.index if self._train_data else None
        return 1 if index is None else epoch_length(index) / len(index.firsts)

    @cached_property
    def _workload(self) -> Workload:
        if self._train_data is None:
            possible = np.array(self._task.possible_sizes())
            return Workload(possible, None, self._stage.batch_size, real=False)
        index = self._train_data.index
        evaluation = self._task.all_sizes(self._eval_data.index) if self._eval_data else None
        akin = len(index.firsts) < max(len(index), epoch_length(index))
        return Workload(
            self._task.all_sizes(index),
            evaluation,
            self._stage.batch_size,
            real=True,
            akin=akin,
            epoch=epoch_length(index),
        )


def _accepted(data: CheckedData) -> CheckedData:
    if error := data.refusal():
        raise error
    return data


def _rehearsal(profile: Profile, chosen: Settings) -> Profile:
    """What was chosen for the GPUs, with micro-batches that this host has room for."""
    kept = chosen.model_dump(include={"quantization", "zero_stage", "offload", "optimizer", "compile"})
    checkpointing = {key: True for key in ("gradient_checkpointing", "selective_checkpointing") if getattr(chosen, key)}
    return profile.changed(device="cpu", dtype="fp32", memory="auto", **kept, **checkpointing)


def _stored(data: CheckedData | None) -> PlannedData | None:
    return (
        PlannedData(index=str(data.index.path), examples=epoch_length(data.index), fingerprint=data.fingerprint)
        if data
        else None
    )
