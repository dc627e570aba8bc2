"""Predict how long a stage takes, and how much disk it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes, format_duration
from lowres.config.stage import Stage
from lowres.data.batching import Sizes
from lowres.data.index import Index
from lowres.data.order import count_steps, epoch_length, examples_used, uses_all
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.registry import engine_spec
from lowres.engines.spec import FP32
from lowres.errors import LowresError
from lowres.plan import speed
from lowres.plan.memory import MemoryPlan
from lowres.plan.plan import CONVERTED_WEIGHTS, ENCODER_CACHE, Alternative, Time
from lowres.plan.search import Option
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload
from lowres.run.checkpoints import run_folder_bytes
from lowres.tasks.protocol import Cache, PretrainedFiles, TaskProtocol

# Importing the libraries and starting the workers.
START_SECONDS = 15
DISK_BYTES_PER_SECOND = 500e6
# Decoding a clip and computing its features, shared among a rank's threads. A GPU may encode faster than that.
CLIP_READING_SECONDS = 0.005


class Amount(NamedTuple):
    """How much data a stage has. `examples` is None if that is not known."""

    examples: int | None  # in an epoch
    cache_bytes: int | None = None  # for all of the data
    # A short stage encodes only the clips that it uses.
    used_entries: int = 0
    used_bytes: int = 0


def amount_in(stage: Stage, indexes: Sequence[Index], cache: Cache | None) -> Amount:
    """Count the data in these indexes, of which the first is for training."""
    if cache is None:
        return Amount(epoch_length(indexes[0]))
    entries = cache.entries(row for index in indexes for row in index.one_of_each_group())
    size = sum(map(cache.count_bytes, entries))
    if uses_all(stage, indexes[0]):
        return Amount(epoch_length(indexes[0]), size, len(entries), size)
    used = cache.entries(examples_used(stage, *indexes))
    return Amount(epoch_length(indexes[0]), size, len(used), sum(map(cache.count_bytes, used)))


def assumed_amount(
    task: TaskProtocol[Any], stage: Stage, sizes: Sizes, cache: Cache | None, hours: float | None
) -> Amount:
    """Count examples of these sizes, each with its own clip, for these `hours` of audio or else for `max_steps`."""
    examples = stage.max_steps and stage.max_steps * stage.batch_size
    if hours:
        if not (seconds := task.options.limits(np.array([sizes])).get("data.max_seconds", [0])[0]):
            problem = "--hours cannot be turned into examples, since this task does not say how long its audio is"
            raise LowresError(problem, key="task", fix="set `max_steps` instead, or plan with the data")
        examples = math.ceil(hours * 3600 / seconds)
    if not (cache and examples):
        return Amount(examples)
    used, size = min(examples, count_steps(stage, examples) * stage.batch_size), cache.dummy_bytes(sizes)
    return Amount(examples, examples * size, used, used * size)


@dataclass(frozen=True)
class Forecast:
    traces: TraceCache
    stage: Stage
    gpu: Gpu | None
    workload: Workload
    amount: Amount
    files: PretrainedFiles

    def time(self, option: Option, memory: MemoryPlan) -> Time:
        """Predict the time from the first step to the last, with an empty cache and the models downloaded."""
        if not (examples := self.amount.examples):
            return Time(step_seconds=option.seconds)
        steps, settings = count_steps(self.stage, examples), option.settings
        read_bytes = self.files.total_bytes + self._converted_bytes(settings)
        # An epoch's last step is smaller than the one that was priced.
        trained = steps * examples / math.ceil(examples / self.stage.batch_size)
        priced = min(self.stage.batch_size, examples) if self.workload.real else self.stage.batch_size
        parts = {
            "loading": START_SECONDS + read_bytes / DISK_BYTES_PER_SECOND,
            "encoder cache": self._cache_seconds(settings, memory),
            "training": option.seconds * trained / priced,
            "evaluation": option.evaluation_seconds * steps,
        }
        seconds = sum(parts.values())
        low, high = speed.time_range(seconds, self.gpu)
        return Time(
            step_seconds=option.seconds, seconds=seconds, low_seconds=low, high_seconds=high, steps=steps, parts=parts
        )

    def alternative(self, option: Option, memory: MemoryPlan) -> Alternative:
        return Alternative(
            summary=option.settings.summary,
            quantization=option.settings.quantization,
            host_bytes=round(option.host_bytes),
            time=self.time(option, memory),
        )

    def disk(self, settings: Settings, trainable: int) -> dict[str, int]:
        keeps_best = bool(self.stage.eval.steps and self.stage.data.has_eval)
        return {
            "pretrained weights": self.files.total_bytes,
            CONVERTED_WEIGHTS: self._converted_bytes(settings),
            ENCODER_CACHE: self.amount.used_bytes,
            "checkpoints": run_folder_bytes(trainable, settings.optimizer_spec) + keeps_best * FP32 * trainable,
        }

    def _converted_bytes(self, settings: Settings) -> int:
        same_dtype = TORCH_DTYPES[settings.dtype] == self.files.streamed_dtype
        in_nf4 = bool(self.traces.task.options.stored_in_nf4)
        if in_nf4 and settings.quantization == "nf4":  # the codes are mapped from the model's own files
            return (
                0 if same_dtype else round(settings.layer_streaming * self.files.spared_weights * settings.dtype_bytes)
            )
        if (settings.quantization == "none" and same_dtype and not in_nf4) or not settings.layer_streaming:
            return 0
        return round(engine_spec(settings).memory(self.traces.model_size(settings)).shared_host)

    def _cache_seconds(self, settings: Settings, memory: MemoryPlan) -> float:
        return self._encoding_seconds(settings, self.amount.used_entries, memory.clips_at_a_time)

    def cost_without_cache(self, settings: Settings, clips: int | None) -> str:
        """Say what it costs to run the frozen part in every step, and not once for each of the data's `clips`."""
        cached, examples = settings.changed(encoder_cache=True), self.amount.examples
        size = self.traces.encoder_size(cached)
        weights = f"its weights take {format_bytes(size.frozen_bytes + size.unshardable_bytes)}"
        step = self._encoding_seconds(cached, self.stage.batch_size, settings.micro_batch_size)
        text = f"{weights}, and it adds about {format_duration(step)} to each step"
        if not examples:
            return text
        trained = round(count_steps(self.stage, examples) * examples / math.ceil(examples / self.stage.batch_size))
        once = min(trained, clips or examples * len(set(self.stage.data.augment.speed)))
        if once == trained:
            return f"{text}. No clip repeats at the same speed, so filling the cache would have taken as long"
        more = self._encoding_seconds(cached, trained - once, settings.micro_batch_size)
        return f"{text}. It encodes {trained:,} clips and not {once:,}, which takes about {format_duration(more)} more"

    def _encoding_seconds(self, settings: Settings, entries: int, at_a_time: int) -> float:
        if not entries:
            return 0
        sizes, clips = self.workload.typical, math.ceil(entries / settings.world_size)
        trace = self.traces.encoder_trace(settings, self.gpu, sizes)
        weights = self.traces.encoder_size(settings)
        plain = Settings(
            device=settings.device, world_size=settings.world_size, nodes=settings.nodes, dtype=settings.dtype
        )
        encoding = speed.forward_seconds(plain, self.gpu, weights, trace, clips, at_a_time)
        return max(encoding, clips * CLIP_READING_SECONDS)
