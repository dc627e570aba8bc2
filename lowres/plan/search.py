"""Search the settings that a profile allows for the fastest that fit in memory."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from lowres.config.profile import Profile
from lowres.config.settings import Settings, conflict
from lowres.data.batching import Sizes
from lowres.engines.registry import engine_spec
from lowres.plan.hardware import Hardware
from lowres.plan.memory import answers_at_a_time, host_bytes
from lowres.plan.plan import MAX_EXACT_SLOWDOWN
from lowres.plan.size_checks import largest_micro_batch
from lowres.plan.speed import forward_seconds, step_seconds, token_seconds
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload

# Streaming takes host memory, and its speed is less certain. So streaming every layer must gain this much, and
# streaming some of them in proportion.
STREAMING_MUST_GAIN = 0.1
# A search of streamed settings first tries this many evenly spaced counts of layers, and then those around the best.
_COARSE_COUNTS = 4


@dataclass(frozen=True)
class Option:
    settings: Settings
    peak_bytes: float  # at the smallest micro-batch that the profile allows
    host_bytes: float
    fits_device: bool
    fits_host: bool
    micro_batch: int  # of typical examples; if it does not fit the device, the one that `peak_bytes` is for
    seconds: float  # for a step
    evaluation_seconds: float = 0  # a step's share of all the evaluations

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.evaluation_seconds

    @property
    def fits(self) -> bool:
        return self.fits_device and self.fits_host

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key: first the fastest that fits, then by need of host memory, then by need of the device's."""
        if self.fits:
            return 0, self.total_seconds * (1 + STREAMING_MUST_GAIN * self.settings.layer_streaming)
        return (1, self.host_bytes) if self.fits_device else (2, self.peak_bytes)


@dataclass(frozen=True)
class Choice:
    """The result of the search. If nothing fits, `option` is the one that comes closest."""

    option: Option
    rejected: list[Option]  # options that would be faster or more exact, given enough memory
    alternative: Option | None = None  # the quantized option, if an exact one was chosen over it, or the reverse


class SettingsSearch:
    def __init__(self, traces: TraceCache, profile: Profile, workload: Workload) -> None:
        self._traces = traces
        self._profile = profile
        self._workload = workload
        self._hardware = Hardware.of(profile)
        self._rank_examples = workload.rank_share(profile.world_size)

    def choose(self) -> Choice:
        """Return the fastest exact settings that fit or, if there are none or they are too slow, quantized ones."""
        candidates = self._candidates()
        quantized = [settings for settings in candidates if settings.quantization != "none"]
        tried: list[Option] = []
        exact = self._best([settings for settings in candidates if settings.quantization == "none"], tried)
        if exact and exact.fits and not (quantized and self._worth_comparing(exact, quantized)):
            return Choice(exact, self._rejected(tried, exact))
        tried_exact = list(tried)
        lossy = self._best(quantized, tried)
        if (
            lossy
            and lossy.fits
            and not (exact and exact.fits and exact.total_seconds <= MAX_EXACT_SLOWDOWN * lossy.total_seconds)
        ):
            alternative = exact if exact and exact.fits_device else None
            if alternative and not alternative.fits_host:  # show it as it would run with enough host memory
                unlimited = self._profile.changed(host_memory="auto", quantization="none")
                alternative = SettingsSearch(self._traces, unlimited, self._workload).choose().option
            return Choice(
                lossy, self._rejected([it for it in tried if it is not exact or not alternative], lossy), alternative
            )
        if exact and exact.fits:
            return Choice(exact, self._rejected(tried_exact, exact), lossy if lossy and lossy.fits else None)
        return Choice(min(tried, key=_rank), [])

    def any_fits(self) -> bool:
        return any(self._with_best_streaming(settings).fits for settings in self._candidates())

    def _worth_comparing(self, exact: Option, quantized: list[Settings]) -> bool:
        """Whether to plan quantized settings too: to choose them if they are much faster, or to show their time."""
        if True not in self._profile.layer_streaming:
            return False
        fastest = min(map(self._seconds, quantized))
        return bool(exact.settings.layer_streaming) or exact.total_seconds > MAX_EXACT_SLOWDOWN * fastest

    def _best(self, candidates: list[Settings], tried: list[Option]) -> Option | None:
        """Return the fastest option in the first tier of optimizers where any fits, or else the closest."""
        options: list[Option] = []
        for _, tier in itertools.groupby(sorted(candidates, key=self._lossiness), self._lossiness):
            for settings in sorted(tier, key=self._seconds):
                if any(option.rank <= (0, self._seconds(settings)) for option in options):
                    break  # it would be slower even with unlimited memory
                options.append(self._with_best_streaming(settings))
            if any(option.fits for option in options):
                break
        tried += options
        return min(options, key=_rank, default=None)

    def _candidates(self) -> list[Settings]:
        """Return the profile's choices, each in its fastest form: least checkpointing, and largest micro-batch."""
        most = largest_micro_batch(self._traces.task, self._workload.largest_of_all)
        sizes = self._profile.micro_batch_size or [min(self._rank_examples, most)]
        least = float(min(self._profile.gradient_checkpointing))
        candidates = (
            self._least_streamed(settings).changed(micro_batch_size=size, gradient_checkpointing=least)
            for settings in self._traces.choices(self._profile)
            for size in sizes
        )
        return list(dict.fromkeys(candidates))

    def _least_streamed(self, settings: Settings) -> Settings:
        if not settings.layer_streaming or not self._streamable_layers:
            return settings.reset("layer_streaming")
        only_all = False not in self._profile.layer_streaming
        return settings if only_all else settings.changed(layer_streaming=1 / self._streamable_layers)

    @cached_property
    def _streamable_layers(self) -> int:
        """The number of layers in the largest part of the model that can be streamed."""
        stacks = self._traces.model_size(self._reference).stacks
        return len(max(stacks, key=lambda stack: sum(stack.layer_bytes)).layer_bytes) if stacks else 0

    def _with_best_streaming(self, fastest: Settings) -> Option:
        """Choose how many layers to stream. Each one frees memory for larger micro-batches, and has to be copied."""
        if fastest.layer_streaming in (0, 1):
            return self._with_best_checkpointing(fastest)
        layers = self._streamable_layers
        return _best_count(
            range(1, layers + 1),
            lambda count: self._with_best_checkpointing(fastest.changed(layer_streaming=count / layers)),
        )

    def _lossiness(self, settings: Settings) -> tuple[bool, int]:
        """Return a sort key for the loss in quality, which no gain in speed may outweigh.

        Optimizers learn differently, so they are ranked in the profile's order.
        """
        position = self._profile.optimizer.index(settings.optimizer)
        return settings.optimizer_spec.eight_bit, position

    def _with_best_checkpointing(self, fastest: Settings) -> Option:
        """Return the option for these settings with the fastest checkpointing that fits."""
        if not self._traces.layers(fastest):
            return self._option(fastest.changed(gradient_checkpointing=0.0, selective_checkpointing=False))
        best = self._with_best_fraction(fastest)
        selective = fastest.changed(selective_checkpointing=True)
        allowed = True in self._profile.selective_checkpointing and not conflict(selective, self._hardware.gpu)
        allowed &= "selective_checkpointing" not in self._traces.task.options.unsupported
        # If every layer is fully checkpointed, no layer is left for selective checkpointing.
        unfilled = best.settings.gradient_checkpointing < 1
        could_help = self._seconds(selective) < best.seconds if best.fits_device else unfilled
        if allowed and could_help:
            best = min(best, self._with_best_fraction(selective), key=_rank)
        settings = best.settings
        all_checkpointed = settings.gradient_checkpointing == 1
        return replace(best, settings=settings.changed(selective_checkpointing=False)) if all_checkpointed else best

    def _with_best_fraction(self, fastest: Settings) -> Option:
        """Choose the fraction of fully checkpointed layers: the fastest that fits, or else the largest."""
        layers = self._traces.layers(fastest)
        allowed = set(self._profile.gradient_checkpointing)

        def option(count: int) -> Option:
            return self._option(fastest.changed(gradient_checkpointing=count / layers))

        smallest = option(layers * max(allowed))
        if len(allowed) == 1 or not smallest.fits_device:
            return smallest
        # Under streaming this runs for many counts of streamed layers, so it cannot try every fraction.
        counts = range(layers + 1)
        return _best_count(counts, option) if fastest.layer_streaming else min(map(option, counts), key=_rank)

    def _rejected(self, tried: list[Option], chosen: Option) -> list[Option]:
        position, profile = tried.index(chosen), self._profile
        # Options tried after the chosen one are listed only if they do not fit; the others were simply slower.
        options = tried[:position] + [option for option in tried[position + 1 :] if not option.fits]
        settings = chosen.settings
        least = settings.changed(
            gradient_checkpointing=float(min(settings.gradient_checkpointing, *profile.gradient_checkpointing)),
            selective_checkpointing=min(settings.selective_checkpointing, *profile.selective_checkpointing),
        )
        if least != settings:
            options.append(self._option(least))
        if chosen.micro_batch < settings.micro_batch_size:
            engine = engine_spec(settings).memory(self._traces.model_size(settings))
            most = settings.micro_batch_size
            peak = engine.resident + engine.buffers + self._activations(settings, self._workload.typical, most)
            seconds = self._seconds(settings)
            options.append(replace(chosen, peak_bytes=peak, fits_device=False, micro_batch=most, seconds=seconds))
        return options

    def _option(self, settings: Settings) -> Option:
        """Predict the peak memory, the typical micro-batch and the step time of these settings."""
        engine = engine_spec(settings).memory(self._traces.model_size(settings))
        workload, budget = self._workload, self._hardware.tensor_bytes
        fixed = self._profile.micro_batch_size is not None
        least = min(settings.micro_batch_size, self._rank_examples) if fixed else 1
        pass_bytes = self._activations(settings, workload.largest, least)
        if sizes := workload.largest_evaluated:
            count = min(settings.micro_batch_size, workload.evaluation_share(settings.world_size)) if fixed else 1
            evaluation = self._traces.trace("evaluation", settings, self._hardware.gpu, sizes, count)
            pass_bytes = max(pass_bytes, evaluation.peak_bytes)
        encoding = sum(self._traces.encoding(settings, self._hardware.gpu, workload.largest_of_all))
        transient = max(engine.buffers + pass_bytes, engine.stepping, engine.saving)
        peak = max(encoding, engine.loading, engine.resident + transient)
        typical = settings.micro_batch_size
        if peak <= budget and not fixed and typical > 1:
            one, most = (self._activations(settings, workload.typical, count) for count in (1, typical))
            room = budget - engine.resident - engine.buffers
            if most > room:
                typical = 1 + max(0, int((room - one) / (most - one) * (typical - 1)))
        seconds = self._seconds(settings.changed(micro_batch_size=typical))
        host = host_bytes(self._traces, settings, peak)
        fits_host = host <= (self._hardware.host_bytes or math.inf)
        if peak > budget:
            return Option(settings, peak, host, False, fits_host, least, seconds)
        evaluating = workload.evaluations_per_step and self._evaluation_seconds(settings, typical)
        return Option(
            settings, peak, host, True, fits_host, typical, seconds, evaluating * workload.evaluations_per_step
        )

    def _evaluation_seconds(self, settings: Settings, micro_batch: int) -> float:
        """Predict the time of one evaluation."""
        traces, workload, gpu = self._traces, self._workload, self._hardware.gpu
        model, rows = traces.model_size(settings), workload.evaluation_share(settings.world_size)
        trace = traces.trace("evaluation", self._reference, gpu, workload.typical_evaluated, 1)
        seconds = forward_seconds(settings, gpu, model, trace, rows, micro_batch)
        if not ((predictor := traces.task.options.predictor) and predictor.max_rows):
            return seconds
        rows = min(rows, predictor.max_rows)
        together = min(rows, max(1, answers_at_a_time(traces, settings, self._hardware, workload)))
        # A batch goes on until its longest answer ends.
        passes = predictor.passes(workload.longest_evaluated_among(together))
        answering = math.ceil(rows / together) * passes * token_seconds(settings, gpu, model, trace, together)
        return 2 * seconds + answering  # the prompts are read a second time

    def _activations(self, settings: Settings, sizes: Sizes, count: int) -> float:
        """Interpolate a pass's peak between no checkpointing and full checkpointing. This can only overestimate."""
        weights = {0.0: 1 - settings.gradient_checkpointing, 1.0: settings.gradient_checkpointing}
        ends = [(settings.changed(gradient_checkpointing=end), weight) for end, weight in weights.items() if weight]
        gpu = self._hardware.gpu
        return sum(weight * self._traces.trace("training", end, gpu, sizes, count).peak_bytes for end, weight in ends)

    def _seconds(self, settings: Settings) -> float:
        # The FLOPs are the same under all settings, so one trace is enough.
        reference, gpu = self._reference, self._hardware.gpu
        example = self._traces.trace("training", reference, gpu, self._workload.computed, 1)
        model_size = self._traces.model_size(reference.changed(quantization=settings.quantization))
        return step_seconds(settings, gpu, model_size, example, self._rank_examples)

    @cached_property
    def _reference(self) -> Settings:
        return self._traces.choices(self._profile)[0].changed(gradient_checkpointing=1.0)


def _rank(option: Option) -> tuple[int, float]:
    return option.rank


def _best_count(counts: range, option: Callable[[int], Option]) -> Option:
    """Find a good count of layers, by trying ever closer ones around the best so far. A tie goes to the lower."""
    option, stride = cache(option), -(-len(counts) // _COARSE_COUNTS)
    best = min([*counts[::stride], counts[-1]], key=lambda count: option(count).rank)
    while stride > 1:
        stride = -(-stride // 2)
        near = (count for count in (best - stride, best, best + stride) if count in counts)
        best = min(near, key=lambda count: option(count).rank)
    return option(best)
