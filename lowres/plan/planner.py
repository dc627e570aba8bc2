"""Make a plan from a stage and a profile, without a GPU and without loading weights."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from lowres.config.loading import ProfileFile
from lowres.config.profile import Profile
from lowres.config.settings import Settings, Tuning
from lowres.config.stage import Stage
from lowres.data.batching import Sizes
from lowres.data.checking import CheckedData
from lowres.data.index import Index
from lowres.data.order import count_steps, epoch_length, steps_of
from lowres.data.statistics import note_on_overlap, overlapping_rows
from lowres.plan.fitting import fit, fit_to_host
from lowres.plan.forecast import Amount, Forecast, amount_in, assumed_amount
from lowres.plan.plan import ParameterCounts, Plan, PlannedData
from lowres.plan.plan_warnings import UNSPLIT, plan_warnings, warnings_on_split
from lowres.plan.profile_changes import (
    in_stored_nf4,
    keeping_quantization,
    rehearsal_notes,
    rehearsal_profile,
    without_quantization,
)
from lowres.plan.trace.model_size import quantized_weights
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload, as_sizes
from lowres.run.changes import changes_from_parent
from lowres.run.folder import ModelRecord, RunFolder
from lowres.run.lineage import StageOutput, make_record, require_match
from lowres.tasks.protocol import PretrainedFiles, TaskProtocol, changed_by_training

_META = torch.device("meta")
_SAMPLED_EXAMPLES = 4096


class Planner:
    """Plans one stage on any profile with this `tuning`. The profiles share its data check and its traces."""

    def __init__(
        self,
        task: TaskProtocol[Any],
        stage: Stage,
        tuning: Tuning,
        parent: StageOutput | None,
        contents: Mapping[str, str],
        *,
        no_data: bool,
        earlier: ModelRecord | None = None,
        only_evaluates: bool = False,
    ) -> None:
        """`contents` identify the stage's models. `earlier` is the record of the run that this one would resume."""
        self._task, self._stage, self._parent, self._contents = task, stage, parent, contents
        self._earlier, self._only_evaluates = earlier, only_evaluates
        model = task.build(Settings(device="cpu", tuning=tuning), _META)
        tensors = task.stored_tensors(model)
        parameters = [tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
        self._counts = ParameterCounts(
            trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            total=sum(parameter.numel() for parameter in parameters),
        )
        self._shapes = {name: tuple(tensor.shape) for name, tensor in changed_by_training(tensors).items()}
        if parent:
            require_match(parent.shapes, tensors, "`init_from`")
            self._shapes |= parent.shapes
        self._train_data = (
            None if no_data else _require_usable(self._read("eval" if only_evaluates else "train", earlier))
        )
        self._eval_data = _require_usable(self._read("eval", earlier)) if stage.data.has_eval and not no_data else None
        self._traces = TraceCache(task, [data.index for data in (self._train_data, self._eval_data) if data])
        quantizable = quantized_weights(model, "nf4")
        self._can_quantize = not (parent and any(tensors[name] in quantizable for name in parent.shapes))

    def _read(self, split: Literal["train", "eval"], earlier: ModelRecord | None) -> CheckedData:
        """Read the data. If the earlier run's differs only in files that went bad or were mended, keep to its rows."""
        data = self._task.read(split)
        if earlier and self._stage.data.bad_rows == "skip" and not _is_recorded(earlier, split, data):
            restored = self._task.read(split, RunFolder(Path(self._stage.output_dir)).recordings)
            # So many bad files more likely mean a disk that is not mounted.
            if _is_recorded(earlier, split, restored) and not restored.mostly_gone_bad:
                return restored
        return data

    def plan(
        self, source: ProfileFile, *, rehearse: bool = False, with_advice: bool = True, hours: float | None = None
    ) -> tuple[Plan, StageOutput]:
        """Plan on one profile. With no data, `hours` is the amount of audio to plan time and disk for."""
        stage, parent, train_data = self._stage, self._parent, self._train_data
        profile, notes = self._with_possible_quantization(source.profile)
        rehearse = rehearse and profile.device != "cpu"
        free = None if rehearse else source.free_host_bytes  # the GPUs of a rehearsal are on another host
        fitted = fit_to_host(self._traces, profile, self._workload, free, with_advice=with_advice)
        if rehearse and fitted.fits is not False:
            chosen = fitted.settings
            profile = rehearsal_profile(profile, chosen, source.free_host_bytes)
            fitted = fit(self._traces, profile, self._workload, with_advice=False)
            notes += rehearsal_notes(source.name, chosen, fitted.settings)
        settings, amount = fitted.settings, self._amount(fitted.settings, hours)
        forecast = Forecast(self._traces, stage, profile.card, self._workload, amount, self._pretrained_files)
        disk = forecast.disk(settings, self._counts.trainable)

        steps = count_steps(stage, epoch_length(train_data.index)) if train_data else None
        data_notes = list(dict.fromkeys(note for data in (train_data, self._eval_data) if data for note in data.notes))
        notes += data_notes
        if train_data and self._eval_data and (shared := overlapping_rows(train_data.index, self._eval_data.index)):
            notes.append(note_on_overlap(shared))
        notes += [
            *fitted.notes,
            *plan_warnings(stage, profile, settings, steps),
            *self._task.options.notes(settings, parent),
            *self._notes_on_augmentation(forecast, settings if fitted.option else None, profile),
        ]
        notes += changes_from_parent(stage, settings, self._contents, parent) if parent else []
        if settings.shares_prefixes and not stage.data.group_by_audio and self._rows_per_clip >= 2:
            notes.append(
                f"a clip has {self._rows_per_clip:.1f} rows on average; "
                "with `data.group_by_audio: true` they would be in the same step, and share the work on their audio"
            )
        fingerprint = train_data.fingerprint if train_data else None
        record = make_record(stage, settings, fingerprint, parent, self._recorded)
        splits = {"data.train": train_data, "data.eval": self._eval_data}
        contents = {**self._contents, **{key: it.content for key, it in splits.items() if it}}
        contents |= {UNSPLIT: train_data.unsplit} if train_data and train_data.unsplit else {}
        record = record.changed(contents=contents)
        notes += warnings_on_split(record, parent.record) if parent and not self._only_evaluates else []
        plan = Plan(
            **settings.model_dump(),
            profile=source.name,
            fits=fitted.fits,
            parameters=self._counts.changed(cached=self._cached_parameters(settings)),
            memory=fitted.memory_plan.memory,
            budget=fitted.memory_plan.budget,
            probes=fitted.memory_plan.probes,
            answers_at_a_time=max(1, fitted.memory_plan.answers_at_a_time),
            clips_at_a_time=fitted.memory_plan.clips_at_a_time,
            only_evaluates=self._only_evaluates,
            may_checkpoint=True in profile.gradient_checkpointing and self._traces.layers(settings) > 0,
            rejected=fitted.rejected,
            advice=fitted.advice,
            steps=steps,
            train_data=_planned_data(train_data),
            eval_data=_planned_data(self._eval_data),
            cache_bytes=amount.cache_bytes,
            disk_bytes=sum(disk.values()),
            disk_parts=disk,
            time=forecast.time(fitted.option, fitted.memory_plan) if fitted.option and fitted.fits else None,
            alternative=forecast.alternative(fitted.alternative, fitted.memory_plan) if fitted.alternative else None,
            deepspeed=profile.deepspeed,
            notes=notes,
            data_notes=data_notes,
            stage=stage,
            record=record,
        )
        return plan, StageOutput(record, self._shapes)

    def _with_possible_quantization(self, profile: Profile) -> tuple[Profile, list[str]]:
        options = self._task.options
        if options.stored_in_nf4 and "quantization" not in options.unsupported:
            return in_stored_nf4(profile, options.stored_in_nf4, can_quantize=self._can_quantize)
        return keeping_quantization(profile if self._can_quantize else without_quantization(profile), self._earlier)

    def _notes_on_augmentation(self, forecast: Forecast, traced: Settings | None, profile: Profile) -> Iterator[str]:
        keys = " and ".join(f"`{key}`" for key in self._stage.data.augment.uncacheable)
        cached = (traced or Settings(device="cpu")).changed(encoder_cache=True)
        if keys and True in profile.allowed["encoder_cache"] and self._task.options.cache(cached):
            clips = len(self._train_data.index.firsts) if self._train_data else None
            cost = f": {forecast.cost_without_cache(traced, clips)}" if traced else ""
            yield f"with {keys}, a clip differs in each epoch, so the encoder's outputs are not cached{cost}"

    def _cached_parameters(self, settings: Settings) -> int:
        cache = self._task.options.cache(settings)
        return sum(it.numel() for it in cache.build(_META).parameters()) if cache and cache.is_part_of_model else 0

    def _amount(self, settings: Settings, hours: float | None) -> Amount:
        cache = self._task.options.cache(settings)
        if self._train_data is None:
            return assumed_amount(self._task, self._stage, self._workload.largest, cache, hours)
        return amount_in(self._stage, [data.index for data in (self._train_data, self._eval_data) if data], cache)

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        options, data = self._task.options, None if self._only_evaluates else self._train_data
        return {**options.recorded, **options.recorded_of_data(data.index if data else None, self._parent)}

    @cached_property
    def _pretrained_files(self) -> PretrainedFiles:
        return self._task.options.pretrained_files()

    @cached_property
    def _rows_per_clip(self) -> float:
        index = self._train_data.index if self._train_data else None
        return 1 if index is None else epoch_length(index) * index.copies / len(index.firsts)

    @cached_property
    def _workload(self) -> Workload:
        if self._train_data is None:
            possible = np.array(self._task.possible_sizes())
            return Workload(possible, None, self._stage.batch_size, real=False)
        index = self._train_data.index
        evaluation = self._task.all_sizes(self._eval_data.index) if self._eval_data else None
        steps = count_steps(self._stage, epoch_length(index))
        evaluations = -(-steps // (self._stage.eval.steps or steps)) + self._stage.eval.at_start
        shares_prefixes = len(index.firsts) < max(len(index), epoch_length(index) * index.copies)
        return Workload(
            self._task.all_sizes(index),
            evaluation,
            self._stage.batch_size,
            real=True,
            shares_prefixes=shares_prefixes,
            epoch=epoch_length(index),
            unshared=self._unshared_sizes(index) if self._stage.data.group_by_audio else None,
            evaluations_per_step=evaluations / steps if self._eval_data else 0,
        )

    def _unshared_sizes(self, index: Index) -> Sizes | None:
        """Return the mean sizes of the first step's examples, with each shared prefix counted once."""
        if not (prefix_of := self._task.options.shared_prefix):
            return None
        seen, rows = set(), []
        for example in index.take(next(steps_of(self._stage, index))[:_SAMPLED_EXAMPLES]):
            family, rest = prefix_of(example)
            rows.append(rest if family in seen else self._task.sizes(example))
            seen.add(family)
        return as_sizes(np.ceil(np.mean(rows, axis=0)))


def _is_recorded(record: ModelRecord, split: str, data: CheckedData) -> bool:
    content = record.contents.get(key := f"data.{split}")
    return content == data.content if content else record.learnt.get(key, data.fingerprint) == data.fingerprint


def _require_usable(data: CheckedData) -> CheckedData:
    if error := data.refusal():
        raise error
    return data


def _planned_data(data: CheckedData | None) -> PlannedData | None:
    if not data:
        return None
    recordings = [manifest.recordings for manifest in data.manifests if manifest.recordings]
    return PlannedData(
        index=str(data.index.path),
        examples=epoch_length(data.index),
        fingerprint=data.fingerprint,
        recordings=recordings,
    )
