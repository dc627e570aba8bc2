"""Fit a task to a profile: choose the settings, predict their memory, and say why others were rejected."""

import math
from dataclasses import dataclass, field, replace

from lowres.config.profile import Profile
from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes
from lowres.plan.advice import advise, for_a_short_host
from lowres.plan.hardware import Hardware
from lowres.plan.memory import MemoryPlan, MemoryPlanner
from lowres.plan.plan import Memory
from lowres.plan.search import Option, SettingsSearch
from lowres.plan.size_checks import require_plannable
from lowres.plan.trace.fake_tensor import UntraceableError
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload


@dataclass(frozen=True)
class Fit:
    settings: Settings
    fits: bool | None
    memory_plan: MemoryPlan
    rejected: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    option: Option | None = None  # None if the step cannot be traced
    alternative: Option | None = None


def fit(traces: TraceCache, profile: Profile, workload: Workload, *, with_advice: bool) -> Fit:
    """Choose the settings for a profile, and return them with their memory plan and notes for the user."""
    require_plannable(traces.task, profile, workload)
    hardware = Hardware.of(profile)
    try:
        choice = SettingsSearch(traces, profile, workload).choose()
        chosen, by_memory = choice.option, profile.micro_batch_size is None
        settings = chosen.settings.changed(micro_batch_size=1) if by_memory and not chosen.fits else chosen.settings
        memory_plan = MemoryPlanner(traces, settings, hardware, workload).plan(by_memory=by_memory, fits=chosen.fits)
    except UntraceableError as error:
        return _fit_without_trace(traces, profile, hardware, error)
    notes = []
    if not traces.layers(settings) and False not in profile.gradient_checkpointing:
        notes.append("this model has no layers that can be checkpointed, so `gradient_checkpointing` is off")
    notes += [why for name, why in traces.task.options.unsupported.items() if why and _asks_for(profile, name)]
    unsupported = "layer_streaming" in traces.task.options.unsupported
    if _asks_for(profile, "layer_streaming") and not (settings.layer_streaming or unsupported):
        notes.append("this model has no frozen layers on the device, so `layer_streaming` is off")
    if profile.compile and not settings.compile:
        notes.append(f"`compile` is off: {settings.why_not_compiled}")
    if traces.why_measured:
        notes.append(
            f"this step cannot be traced ({traces.why_measured}), "
            "so its memory was measured on real batches of one and two examples, on the CPU in fp32"
        )
    if traces.why_encoding_measured and settings.encoder_cache:
        notes.append(
            f"the front end cannot be traced ({traces.why_encoding_measured}), "
            "so its weights were loaded, and its memory was measured on the CPU"
        )
    one_device = Hardware(hardware.gpu, 1, hardware.memory_bytes)
    if chosen.fits and one_device.tensor_bytes < memory_plan.memory.phases.get("generation", 0):
        how = "needs --cpu" if settings.quantization == "int8" else "will stream it, which is slow"
        notes.append(f"the trained model will not fit whole on one of these devices, so `lowres generate` {how}")
    if not memory_plan.answers_at_a_time:
        notes.append(
            "warning: one long answer may not fit in evaluation; lower `data.max_tokens`, or set `eval.metrics: loss`"
        )
    rejected = [_rejection_reason(option, chosen, hardware) for option in choice.rejected]
    advice = advise(traces, profile, workload, chosen) if with_advice and not chosen.fits else []
    return Fit(settings, chosen.fits, memory_plan, rejected, advice, notes, chosen, choice.alternative)


def fit_to_host(
    traces: TraceCache, profile: Profile, workload: Workload, free_bytes: int | None, *, with_advice: bool
) -> Fit:
    """Fit the profile, within the host's free memory if that is known."""
    plans_host = profile.host_memory or True in profile.layer_streaming
    if not (plans_host and free_bytes) or free_bytes >= (profile.host_memory or math.inf):
        return fit(traces, profile, workload, with_advice=with_advice)
    limited = profile.changed(host_memory=f"{free_bytes / 2**10}KiB")
    fitted = fit(traces, limited, workload, with_advice=False)
    if fitted.fits is not False:
        return fitted
    # Streamed weights that the host cannot hold are read from disk at every pass. Anything else may be swapped
    # out at less cost, so it only gets a warning from the machine's checks.
    if any(not settings.layer_streaming for settings in profile.choices()):
        unstreamed = fit(traces, profile.changed(layer_streaming=False), workload, with_advice=False)
        if unstreamed.fits:
            return unstreamed
    fitted = fit(traces, limited, workload, with_advice=with_advice)
    return replace(fitted, advice=for_a_short_host(fitted.advice))


def _asks_for(profile: Profile, setting: str) -> bool:
    return Settings.model_fields[setting].default not in profile.allowed[setting]


def _fit_without_trace(traces: TraceCache, profile: Profile, hardware: Hardware, error: UntraceableError) -> Fit:
    """Choose settings without a trace: the profile's first choice, most checkpointing and smallest micro-batch."""
    settings = traces.choices(profile)[0].changed(
        gradient_checkpointing=float(max(profile.gradient_checkpointing)),
        micro_batch_size=min(profile.micro_batch_size or [1]),
    )
    note = f"this step cannot be traced ({error}), so memory is not predicted, and lists use their first value"
    return Fit(settings, None, MemoryPlan(Memory(available_bytes=hardware.memory_bytes), None, []), notes=[note])


def _rejection_reason(option: Option, chosen: Option, hardware: Hardware) -> str:
    summary, size = option.settings.summary, option.micro_batch
    if option.fits_device and not option.fits_host:
        return f"{summary}: needs {format_bytes(option.host_bytes)} on the host"
    if not option.fits:
        return f"{summary}, micro-batches of {size}: needs {format_bytes(hardware.required(option.peak_bytes))}"
    slower = option.total_seconds / chosen.total_seconds - 1
    how_much = f"{slower:.0%}" if slower >= 0.01 else "slightly"
    return f"{summary}: fits only at micro-batch {size}, which is {how_much} slower"
