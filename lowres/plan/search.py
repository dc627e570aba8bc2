"""Search the settings that a profile allows for the fastest that fit in memory."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from lowres.config.profile import Profile
from lowres.config.settings import Settings, conflict
from lowres.data.batching import Sizes
from lowres.engines.registry import engine_spec
from lowres.plan.hardware import Hardware
from lowres.plan.size_checks import largest_micro_batch
from lowres.plan.speed import step_seconds
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload


@dataclass(frozen=True)
class Option:
    settings: Settings
    peak_bytes: float  # at the smallest micro-batch that the profile allows
    fits: bool
    micro_batch: int  # of typical examples; if it does not fit, the one that `peak_bytes` is for
    seconds: float  # for a step


@dataclass(frozen=True)
class Choice:
    """The result of the search. If nothing fits, `option` is the one that needs the least memory."""

    option: Option
    rejected: list[Option]  # options that would be faster or more exact, given enough memory


class SettingsSearch:
    def __init__(self, traces: TraceCache, profile: Profile, workload: Workload) -> None:
        self._traces = traces
        self._profile = profile
        self._workload = workload
        self._hardware = Hardware.of(profile)
        self._rank_examples = workload.rank_share(profile.world_size)

    def choose(self) -> Choice:
        """Try the settings in tiers, least lossy first, and return the fastest in the first tier where any fit."""
        tried: list[Option] = []
        for _, tier in itertools.groupby(sorted(self._candidates(), key=self._lossiness), self._lossiness):
            best: Option | None = None
            for settings in sorted(tier, key=self._seconds):
                if best and self._seconds(settings) >= best.seconds:
                    break  # it would be slower even with unlimited memory
                option = self._with_best_checkpointing(settings)
                tried.append(option)
                if option.fits and (best is None or option.seconds < best.seconds):
                    best = option
            if best:
                return Choice(best, self._rejected(tried, best))
        return Choice(min(tried, key=lambda option: option.peak_bytes), [])

    def _candidates(self) -> list[Settings]:
        """Return the profile's choices, each in its fastest form: least checkpointing, and largest micro-batch."""
        most = largest_micro_batch(self._traces.task, self._workload.largest_of_all)
        sizes = self._profile.micro_batch_size or [min(self._rank_examples, most)]
        least = float(min(self._profile.gradient_checkpointing))
        return [
            settings.changed(micro_batch_size=size, gradient_checkpointing=least)
            for settings in self._traces.choices(self._profile)
            for size in sizes
        ]

    def _lossiness(self, settings: Settings) -> tuple[bool, bool, int]:
        """Return a sort key for the loss in quality, which no gain in speed may outweigh.

        Optimizers learn differently, so they are ranked in the profile's order.
        """
        position = self._profile.optimizer.index(settings.optimizer)
        return settings.quantization != "none", settings.optimizer_spec.eight_bit, position

    def _with_best_checkpointing(self, fastest: Settings) -> Option:
        """Return the option for these settings with the fastest checkpointing that fits."""
        if not self._traces.layers(fastest):
            return self._option(fastest.changed(gradient_checkpointing=0.0, selective_checkpointing=False))
        best = self._with_best_fraction(fastest)
        selective = fastest.changed(selective_checkpointing=True)
        allowed = True in self._profile.selective_checkpointing and not conflict(selective, self._hardware.gpu)
        allowed &= "selective_checkpointing" not in self._traces.task.options.unsupported
        # If every layer is fully checkpointed, no layer is left for selective checkpointing.
        could_help = self._seconds(selective) < best.seconds if best.fits else best.settings.gradient_checkpointing < 1
        if allowed and could_help:
            options = best, self._with_best_fraction(selective)
            best = min(options, key=lambda it: (not it.fits, it.seconds if it.fits else it.peak_bytes))
        settings = best.settings
        all_checkpointed = settings.gradient_checkpointing == 1
        return replace(best, settings=settings.changed(selective_checkpointing=False)) if all_checkpointed else best

    def _with_best_fraction(self, fastest: Settings) -> Option:
        """Choose the fraction of fully checkpointed layers: the fastest that fits, or else the largest."""
        layers = self._traces.layers(fastest)
        allowed = set(self._profile.gradient_checkpointing)
        fractions = [count / layers for count in range(layers + 1)] if len(allowed) > 1 else [float(allowed.pop())]
        smallest = self._option(fastest.changed(gradient_checkpointing=fractions[-1]))
        if not smallest.fits:
            return smallest
        options = [self._option(fastest.changed(gradient_checkpointing=it)) for it in fractions]
        return min((option for option in options if option.fits), key=lambda option: option.seconds)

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
            options.append(Option(settings, peak, False, most, self._seconds(settings)))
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
        return Option(settings, peak, peak <= budget, typical if peak <= budget else least, seconds)

    def _activations(self, settings: Settings, sizes: Sizes, count: int) -> float:
        """Interpolate a pass's peak between no checkpointing and full checkpointing. This can only overestimate."""
        weights = {0.0: 1 - settings.gradient_checkpointing, 1.0: settings.gradient_checkpointing}
        ends = [(settings.changed(gradient_checkpointing=end), weight) for end, weight in weights.items() if weight]
        gpu = self._hardware.gpu
        return sum(weight * self._traces.trace("training", end, gpu, sizes, count).peak_bytes for end, weight in ends)

    def _seconds(self, settings: Settings) -> float:
        # The FLOPs are the same under all settings, so one trace is enough.
        reference, gpu = self._reference, self._hardware.gpu
        example = self._traces.trace("training", reference, gpu, self._workload.typical, 1)
        model_size = self._traces.model_size(reference.changed(quantization=settings.quantization))
        return step_seconds(settings, gpu, model_size, example, self._rank_examples)

    @cached_property
    def _reference(self) -> Settings:
        return self._traces.choices(self._profile)[0].changed(gradient_checkpointing=1.0)
