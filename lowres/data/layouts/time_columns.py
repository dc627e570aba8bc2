"""Choose the columns that hold a segment's times, and their units."""

from contextlib import suppress
from statistics import median

from lowres.config.stage import Source, TimeUnit
from lowres.data.fields import nested_value
from lowres.data.layouts.sample import Sample, stated_columns
from lowres.data.layouts.segments import TimeKey, Times
from lowres.data.layouts.tools import Tool

_MILLISECONDS_PER_SECOND = (950, 1050)
_SAMPLE_RATES = (4_000, 200_000)


def time_columns(sample: Sample, source: Source, tool: Tool) -> Times:
    stated, given = stated_columns(source.columns), source.columns.time_unit if source.columns else None
    named = {role: stated[role][0] for role in ("offset", "duration", "end") if role in stated}
    usual = {"offset": "offset", "duration": "duration"}
    own = dict(zip(("offset", "end"), tool.span, strict=True)) if tool.span and not named else {}
    keys = usual | own | named
    of_span = _unit_of_span(sample, keys, tool) if "end" in keys else "seconds"
    # In a table that only resembles SpeechBrain's, times in seconds may say where a clip was once cut from.
    resembles = tool.name == "speechbrain" and source.format != tool.name and {"wrd", "words"}.isdisjoint(sample.names)
    if own and resembles and (source.format or (of_span == "seconds" and not given)):
        keys = usual
    units: dict[str, TimeUnit] = {"offset": of_span, "end": of_span, "duration": "seconds"}
    chosen = {role: TimeKey.of_name(name, given, units[role]) for role, name in keys.items()}
    is_named = not named.keys().isdisjoint(("offset", "end"))
    return Times(chosen["offset"], chosen["duration"], chosen.get("end"), given, is_named)


def _unit_of_span(sample: Sample, keys: dict[str, str], tool: Tool) -> TimeUnit:
    """Tell the unit of a start and an end, by how many of them make one second of the `duration` beside them."""
    spans, per_second = [], []
    for fields in sample.records:
        times = {role: str(nested_value(fields, name)).replace(",", ".") for role, name in keys.items()}
        with suppress(ValueError, ZeroDivisionError):
            spans.append(float(times["end"]) - float(times["offset"]))
            per_second.append(spans[-1] / float(times["duration"]))
    rate = median(per_second or [0])
    if _MILLISECONDS_PER_SECOND[0] < rate < _MILLISECONDS_PER_SECOND[1]:
        return "milliseconds"
    if tool.name == "speechbrain":  # it counts samples, but for a few recipes. Its `duration` may be the recording's
        return "samples" if (rate > 2 if per_second else median(spans or [0]) > 500) else "seconds"
    return "samples" if _SAMPLE_RATES[0] < rate < _SAMPLE_RATES[1] else "seconds"
