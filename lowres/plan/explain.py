"""Describe a plan in text, for the user."""

from pathlib import Path

from lowres.config.sizes import format_bytes
from lowres.errors import ExitCode, LowresError, counted
from lowres.files.locations import shown
from lowres.plan.plan import Memory, Plan

_BAR_WIDTH = 50
_INDENT = 11


def describe(plan: Plan) -> str:
    stage, counts = plan.stage, plan.parameters
    parts = stage.trained_parts(plan.tuning)
    start = f", from {shown(Path(stage.init_from))}" if stage.init_from else ""
    rows = {
        "task" if stage.task else "model": [plan.record.task or stage.model.summary],
        "trains": [f"{parts and f'{parts}: '}{counts.trainable:,} of {counts.total:,} parameters{start}"],
        "data": [_data(plan)],
        "runs as": [f"{plan.summary}; {plan.processes}, micro-batches of {micro_batches(plan)}"],
        "speed": [", ".join(_speedups(plan))] if plan.encoder_cache or plan.packing else [],
        "memory": _memory(plan),
        "rejected": plan.rejected,
        "output": [shown(plan.run.path)],
    }
    separator = "\n" + " " * _INDENT
    return "\n".join(f"  {name}".ljust(_INDENT) + separator.join(lines) for name, lines in rows.items() if lines)


def micro_batches(plan: Plan) -> str:
    """Format the number of examples in a micro-batch, as a range from the longest examples to the shortest."""
    if not plan.budget:
        return str(plan.micro_batch_size)
    corners = [tuple(points[end] for points in plan.budget.grid) for end in (-1, 0)]
    counts = dict.fromkeys(min(plan.budget.examples_that_fit(sizes), plan.micro_batch_size) for sizes in corners)
    return " to ".join(map(str, counts))


def does_not_fit_error(plan: Plan, name: str) -> LowresError:
    """Return the error for a plan that does not fit, with the advice as its fix."""
    required, available = plan.memory.required_bytes or 0, plan.memory.available_bytes
    advice = "".join(f"\n    {line}" for line in plan.advice)
    return LowresError(
        f"it does not fit `{plan.profile}`: it needs at least {format_bytes(required)} per device, "
        f"which is {format_bytes(required - available)} more than the {format_bytes(available)} available",
        where=name,
        fix=f"each of these would fit:{advice}" if advice else "use a smaller model, shorter examples, or more memory",
        exit_code=ExitCode.WRONG_MACHINE,
    )


def _data(plan: Plan) -> str:
    stage = plan.stage
    if plan.train_data is None or plan.steps is None:
        limits = f"{stage.data.max_seconds:g} s and {stage.data.max_tokens} tokens"
        limits = "the task's largest example" if stage.task else limits
        return f"not read: planned for {limits}, in steps of {stage.batch_size}"
    return f"{counted(plan.train_data.examples, 'example')}; {counted(plan.steps, 'step')} of {stage.batch_size}"


def _speedups(plan: Plan) -> list[str]:
    size = f" ({format_bytes(plan.cache_bytes)} on disk)" if plan.cache_bytes else ""
    return [f"encoder cache{size}"] * plan.encoder_cache + ["packed rows"] * plan.packing + ["compiled"] * plan.compile


def _memory(plan: Plan) -> list[str]:
    memory = plan.memory
    available = format_bytes(memory.available_bytes)
    if memory.required_bytes is None:
        return [f"{available} per device; memory use is not predicted"]
    verdict = "fits" if plan.fits else "DOES NOT FIT"
    host = f"; about {format_bytes(memory.host_bytes or 0)} on the host" if plan.device == "cuda" else ""
    return [f"{verdict}: {format_bytes(memory.required_bytes)} of {available} per device{host}", *_bars(memory)]


def _bars(memory: Memory) -> list[str]:
    """Draw a bar for each part of the memory. Each bar starts where the previous one ends."""
    scale = _BAR_WIDTH / max(memory.available_bytes, sum(memory.parts.values()))
    lines, used = [], 0
    for name, size in memory.parts.items():
        if size:
            start, end = round(used * scale), round((used + size) * scale)
            lines.append(f"{name:<12}{format_bytes(size):>9} |{' ' * start + '#' * (end - start):<{_BAR_WIDTH}}|")
            used += size
    return lines
