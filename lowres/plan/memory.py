"""Plan the memory of the chosen settings: the budget for micro-batches, and exact traces of the worst cases."""

import itertools
from dataclasses import dataclass

import numpy as np

from lowres.config.settings import Settings
from lowres.data.batching import MemoryBudget, Sizes
from lowres.device.cuda import STAGING_BUFFERS, STAGING_BYTES
from lowres.engines.registry import engine_spec
from lowres.engines.spec import FP32
from lowres.plan.hardware import PROCESS_BYTES, Hardware
from lowres.plan.plan import Memory, ProbeBatch
from lowres.plan.speed import CPU_MICRO_BATCH_BYTES
from lowres.plan.trace_cache import Pass, TraceCache
from lowres.plan.workload import Workload, representative_sizes

# The largest batch of clips while the encoder cache is filled.
_MAX_CLIPS = 16


@dataclass(frozen=True)
class MemoryPlan:
    memory: Memory
    budget: MemoryBudget | None
    probes: list[ProbeBatch]
    answers_at_a_time: int = 1
    clips_at_a_time: int = 1


class MemoryPlanner:
    def __init__(self, traces: TraceCache, settings: Settings, hardware: Hardware, workload: Workload) -> None:
        self._traces = traces
        self._settings = settings
        self._hardware = hardware
        self._workload = workload
        self._model_size = traces.model_size(settings)
        self._engine = engine_spec(settings).memory(self._model_size)
        self._encoding = traces.encoding(settings, hardware.gpu, workload.largest_of_all)
        self._engine_bytes = self._engine.resident + self._engine.buffers

    def plan(self, *, by_memory: bool, fits: bool) -> MemoryPlan:
        """Predict each phase's peak. With `by_memory`, micro-batches are filled to a budget, not to a fixed count."""
        settings, engine, workload = self._settings, self._engine, self._workload
        budget = self._budget() if by_memory and fits and settings.micro_batch_size > 1 else None
        limit = 1 if by_memory and not budget else settings.micro_batch_size
        candidates = representative_sizes(workload.train) if fits and workload.real else [workload.largest]
        probes = self._probes("training", candidates, min(limit, workload.rank_share(settings.world_size)), budget)
        if workload.evaluation is not None:
            limit = min(limit, workload.evaluation_share(settings.world_size))
            probes += self._probes("evaluation", representative_sizes(workload.evaluation), limit, budget)

        clips = self._clips_at_a_time() if fits else 1
        phases: dict[str, float] = {"encoding": self._encoding_bytes(clips)} if settings.encoder_cache else {}
        phases["loading"] = engine.loading
        for probe in probes:
            phases[probe.phase] = max(phases.get(probe.phase, 0), probe.predicted_bytes)
        phases |= {"optimizer step": engine.resident + engine.stepping, "saving": engine.resident + engine.saving}
        peak = max(phases.values())
        required = self._hardware.required(peak)
        parts = {
            "weights": engine.weights,
            "gradients": engine.gradients,
            "optimizer": engine.optimizer,
            "buffers": peak - phases["training"] + engine.buffers,  # includes any phase's excess over training
            "activations": phases["training"] - self._engine_bytes,
            "overhead": required - peak,
        }
        if self._traces.task.options.predictor:
            phases["generation"] = self._generation_bytes()
        memory = Memory(
            peak_bytes=round(peak),
            required_bytes=required,
            available_bytes=self._hardware.memory_bytes,
            host_bytes=round(host_bytes(self._traces, settings, peak)),
            host_available_bytes=self._hardware.host_bytes,
            parts={name: round(size) for name, size in parts.items()},
            phases={name: round(size) for name, size in phases.items()},
        )
        answers = answers_at_a_time(self._traces, settings, self._hardware, workload) if fits else 1
        return MemoryPlan(memory, budget, probes, answers, clips)

    def _trace(self, kind: Pass, sizes: Sizes, count: int) -> int:
        return self._traces.trace(kind, self._settings, self._hardware.gpu, sizes, count).peak_bytes

    def _budget(self) -> MemoryBudget:
        """Trace a grid of sizes, to find the memory that each example adds to a micro-batch."""
        workload, limit = self._workload, self._settings.micro_batch_size
        rows = workload.train if workload.evaluation is None else np.concatenate([workload.train, workload.evaluation])
        if not workload.real:
            rows = np.array([workload.largest])
        grid = [sorted({int(column.min()), int(column.max())}) for column in rows.T]
        # The first size matters most. Add a grid point near most examples, so that an outlier cannot skew their cost.
        grid[0] = sorted({*grid[0], int(np.quantile(rows[:, 0], 0.75))})
        smallest = tuple(points[0] for points in grid)
        padded = not (self._settings.packing and self._settings.encoder_cache)
        if workload.shares_prefixes and not padded:
            grid[0] = sorted({0, *grid[0]})  # for examples whose prefix is already counted in another example
        one, many = (self._trace("training", smallest, count) for count in (1, limit))
        # The memory that does not depend on the batch, such as a dequantized layer.
        constant = one - (many - one) / (limit - 1)
        room = self._hardware.tensor_bytes - self._engine_bytes - constant
        room_bytes = int(room if self._hardware.gpu else min(room, CPU_MICRO_BATCH_BYTES))
        costs = [(self._trace("training", sizes, limit) - constant) / limit for sizes in itertools.product(*grid)]
        return MemoryBudget(room_bytes=room_bytes, grid=grid, padded=padded, example_bytes=costs)

    def _probes(
        self, phase: Pass, candidates: list[Sizes], limit: int, budget: MemoryBudget | None
    ) -> list[ProbeBatch]:
        """Return the micro-batch that takes the most memory and, if it differs, the one with the costliest example."""
        assert phase != "generation"
        batches = []
        for sizes in dict.fromkeys(candidates):
            count = min(limit, budget.examples_that_fit(sizes)) if budget else limit
            predicted = round(self._engine_bytes + self._trace(phase, sizes, count))
            batches.append(ProbeBatch(phase=phase, sizes=list(sizes), examples=count, predicted_bytes=predicted))
        fullest = max(batches, key=lambda batch: batch.predicted_bytes)
        longest = min(batches, key=lambda batch: (batch.examples, -batch.predicted_bytes))
        return [fullest] if longest.examples == fullest.examples else [fullest, longest]

    def _clips_at_a_time(self) -> int:
        """Return how many of the longest clips can be encoded at once. On a CPU this is 1: batches gain nothing."""
        count = _MAX_CLIPS if self._hardware.gpu and self._settings.encoder_cache else 1
        while count > 1 and self._encoding_bytes(count) > self._hardware.tensor_bytes:
            count //= 2
        return count

    def _encoding_bytes(self, clips: int) -> int:
        return sum(self._traces.encoding(self._settings, self._hardware.gpu, self._workload.largest_of_all, clips))

    def _generation_bytes(self) -> float:
        """Return the peak of `lowres generate`, which has the whole model on one device, with a batch of one clip."""
        unsharded = self._settings.changed(zero_stage=0, offload="none")
        model = self._traces.model_size(unsharded)
        trace = self._traces.trace("generation", unsharded, self._hardware.gpu, self._workload.largest, 1)
        trained_width = unsharded.dtype_bytes if model.trainable > model.total / 2 else FP32
        weights = model.frozen_bytes + model.unshardable_bytes + trained_width * model.trainable
        return weights + self._encoding.weight_bytes + max(trace.peak_bytes, self._encoding.pass_bytes)


def answers_at_a_time(traces: TraceCache, settings: Settings, hardware: Hardware, workload: Workload) -> int:
    """Return how many answers of the maximum length fit at once, with their KV cache. 0 means that none fits."""
    predictor, largest = traces.task.options.predictor, workload.largest_evaluated
    if predictor is None or not predictor.max_rows or largest is None:
        return 1
    sizes, engine = predictor.longest(largest), engine_spec(settings).memory(traces.model_size(settings))
    one, two = (traces.trace("generation", settings, hardware.gpu, sizes, count).peak_bytes for count in (1, 2))
    room = hardware.tensor_bytes - engine.resident - engine.buffers
    if one > room:
        return 0
    room = room if hardware.gpu else min(room, CPU_MICRO_BATCH_BYTES)
    return min(traces.task.options.max_micro_batch, 1 + max(0, int((room - one) / max(two - one, 1))))


def host_bytes(traces: TraceCache, settings: Settings, peak: float) -> float:
    """Predict the host memory of all the workers of a node. `peak` is that of one worker's tensors on its device."""
    model, spec = traces.model_size(settings), engine_spec(settings)
    engine = spec.memory(model)
    per_worker = PROCESS_BYTES[settings.device] + engine.host + (peak if settings.device == "cpu" else 0)
    if settings.layer_streaming and settings.device == "cuda":
        per_worker += STAGING_BUFFERS * STAGING_BYTES
    # Weights go straight from their files to the device, except that under ZeRO-3 the first rank reads them all.
    reads_all = spec.shards_weights and settings.quantization == "none"
    whole = traces.model_size(settings.changed(quantization="none")).loaded_whole_bytes
    loading = reads_all * settings.dtype_bytes * model.total + settings.devices * whole
    return settings.devices * per_worker + engine.shared_host + max(loading, FP32 * model.trainable)
