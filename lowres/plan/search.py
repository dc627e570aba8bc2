"""The fastest way that fits, among those that a profile allows."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from lowres.config.profile import Profile
from lowres.config.settings import Settings, conflict
from lowres.data.batching import Sizes
from lowres.engines.registry import engine_spec
from lowres.plan.hardware import Hardware
from lowres.plan.speed import step_seconds
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload


@dataclass(frozen=True)
class Option:
    settings: Settings
    peak_bytes: float  # the least that it can do with
    fits: bool
    micro_batch: int  # of typical examples; if it does not fit, the one that `peak_bytes` is for
    seconds: float  # for a step


@dataclass(frozen=True)
class Choice:
    """If nothing fits, `option` is the one that comes nearest."""

    option: Option
    passed_over: list[Option]  # those that would be faster or more exact, if there were room


class SettingsSearch:
    def __init__(self, traces: TraceCache, profile: Profile, workload: Workload) -> None:
        self._traces = traces
        self._profile = profile
        self._workload = workload
        self._hardware = Hardware.of(profile)
        self._share = workload.rank_share(profile.world_size)

    def choose(self) -> Choice:
        tried: list[Option] = []
        for _, tier in itertools.groupby(sorted(self._candidates(), key=self._loss), self._loss):
            best: Option | None = None
            for settings in sorted(tier, key=self._seconds):
                if best and self._seconds(settings) >= best.seconds:
                    break  # slower even if memory were no object
                option = self._fitted(settings)
                tried.append(option)
                if option.fits and (best is None or option.seconds < best.seconds):
                    best = option
            if best:
                return Choice(best, self._passed_over(tried, best))
        return Choice(min(tried, key=lambda option: option.peak_bytes), [])

    def _candidates(self) -> list[Settings]:
        """Each at its fastest: the least checkpointing, and the largest micro-batch."""
        sizes = self._profile.micro_batch_size or [min(self._share, self._traces.task.options.max_micro_batch)]
        least = float(min(self._profile.gradient_checkpointing))
        return [
            settings.changed(micro_batch_size=size, gradient_checkpointing=least)
            for settings in self._traces.choices(self._profile)
            for size in sizes
        ]

    def _loss(self, settings: Settings) -> tuple[bool, bool, int]:
        """What speed must not buy. Optimizers learn differently, so the profile's order ranks them."""
        position = self._profile.optimizer.index(settings.optimizer)
        return settings.quantization != "none", settings.optimizer_spec.eight_bit, position

    def _fitted(self, fastest: Settings) -> Option:
        """With the checkpointing that makes it fastest in the room there is."""
        if not self._traces.layers(fastest):
            return self._option(fastest.changed(gradient_checkpointing=0.0, selective_checkpointing=False))
        best = self._with_whole_layers(fastest)
        selective = fastest.changed(selective_checkpointing=True)
        allowed = True in self._profile.selective_checkpointing and not conflict(selective, self._hardware.gpu)
        allowed &= "selective_checkpointing" not in self._traces.task.options.unsupported
        # With every layer checkpointed whole, it would have none to work on.
        could_help = self._seconds(selective) < best.seconds if best.fits else best.settings.gradient_checkpointing < 1
        if allowed and could_help:
            options = best, self._with_whole_layers(selective)
            best = min(
                options, key=lambda option: (not option.fits, option.seconds if option.fits else option.peak_bytes)
            )
        settings = best.settings
        idle = settings.gradient_checkpointing == 1
        return replace(best, settings=settings.changed(selective_checkpointing=False)) if idle else best

    def _with_whole_layers(self, fastest: Settings) -> Option:
        layers = self._traces.layers(fastest)
        allowed = set(self._profile.gradient_checkpointing)
        shares = [count / layers for count in range(layers + 1)] if len(allowed) > 1 else [float(allowed.pop())]
        leanest = self._option(fastest.changed(gradient_checkpointing=shares[-1]))
        if not leanest.fits:
            return leanest
        options = [self._option(fastest.changed(gradient_checkpointing=share)) for share in shares]
        return min((option for option in options if option.fits), key=lambda option: option.seconds)

    def _passed_over(self, tried: list[Option], chosen: Option) -> list[Option]:
        position, profile = tried.index(chosen), self._profile
        # Those tried later were slower from the start, unless it is their not fitting that decided.
        options = tried[:position] + [option for option in tried[position + 1 :] if not option.fits]
        settings = chosen.settings
        least = settings.changed(
            gradient_checkpointing=float(min(settings.gradient_checkpointing, *profile.gradient_checkpointing)),
            selective_checkpointing=min(settings.selective_checkpointing, *profile.selective_checkpointing),
        )
        if least != settings:
            options.append(self._option(least))
        if chosen.micro_batch < settings.micro_batch_size:
            share = engine_spec(settings).memory(self._traces.model_size(settings))
            most = settings.micro_batch_size
            peak = share.resident + share.buffers + self._activations(settings, self._workload.typical, most)
            options.append(Option(settings, peak, False, most, self._seconds(settings)))
        return options

    def _option(self, settings: Settings) -> Option:
        share = engine_spec(settings).memory(self._traces.model_size(settings))
        workload, budget = self._workload, self._hardware.tensor_bytes
        fixed = self._profile.micro_batch_size is not None
        least = min(settings.micro_batch_size, self._share) if fixed else 1
        in_a_pass = self._activations(settings, workload.largest, least)
        if sizes := workload.largest_evaluated:
            count = settings.micro_batch_size if fixed else 1
            in_a_pass = max(
                in_a_pass, self._traces.trace("evaluation", settings, self._hardware.gpu, sizes, count).peak_bytes
            )
        encoding = sum(self._traces.encoding(settings, self._hardware.gpu, workload.largest_of_all))
        peak = max(
            encoding, share.loading, share.resident + max(share.buffers + in_a_pass, share.stepping, share.saving)
        )
        typical = settings.micro_batch_size
        if peak <= budget and not fixed and typical > 1:
            one, most = (self._activations(settings, workload.typical, count) for count in (1, typical))
            room = budget - share.resident - share.buffers
            if most > room:
                typical = 1 + max(0, int((room - one) / (most - one) * (typical - 1)))
        seconds = self._seconds(settings.changed(micro_batch_size=typical))
        return Option(settings, peak, peak <= budget, typical if peak <= budget else least, seconds)

    def _activations(self, settings: Settings, sizes: Sizes, count: int) -> float:
        """Between none and all of the layers checkpointed, a straight line can only overstate it."""
        weights = {0.0: 1 - settings.gradient_checkpointing, 1.0: settings.gradient_checkpointing}
        ends = [(settings.changed(gradient_checkpointing=end), weight) for end, weight in weights.items() if weight]
        gpu = self._hardware.gpu
        return sum(weight * self._traces.trace("training", end, gpu, sizes, count).peak_bytes for end, weight in ends)

    def _seconds(self, settings: Settings) -> float:
        # Arithmetic is the same under all settings, so one trace serves.
        reference, gpu = self._reference, self._hardware.gpu
        example = self._traces.trace("training", reference, gpu, self._workload.typical, 1)
        model_size = self._traces.model_size(reference.changed(quantization=settings.quantization))
        return step_seconds(settings, gpu, model_size, example, self._share)

    @cached_property
    def _reference(self) -> Settings:
        return self._traces.choices(self._profile)[0].changed(gradient_checkpointing=1.0)
