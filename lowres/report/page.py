"""Render the report's HTML. The template escapes every value."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import jinja2

from lowres.config.sizes import format_bytes
from lowres.plan.explain import describe
from lowres.report.charts import charts, pen_of
from lowres.report.comparison import alternatives, compare
from lowres.report.history import History
from lowres.report.scores import scores_of, which_weights
from lowres.report.worst_rows import worst_rows
from lowres.version import __version__

_PROBLEM_EVENTS = (
    *("oom", "budget", "overflow", "diverged", "damaged", "leak", "skipped"),
    *("checkpoint_failed", "predictions_failed", "disk_full"),
)
_NAMES_IN_TITLE = 3


def render(stages: Sequence[History]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lowres.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    described = {
        stage: _template_values(stage) | {"pen": pen_of(stages, stage), "number": at}
        for at, stage in enumerate(stages, 1)
    }
    compared = alternatives(stages)
    return templates.get_template("page.html").render(
        title=_title(stages),
        stages=list(described.values()),
        compared=[described[stage] for stage in compared],
        comparison=compare(compared) if compared else None,
        charts=list(charts(stages)),
        version=__version__,
    )


def _title(stages: Sequence[History]) -> str:
    """Name the runs that no other in the report began from."""
    parents = {stage.parent for stage in stages}
    names = [stage.name for stage in stages if stage not in parents]
    return " vs ".join(names) if len(names) <= _NAMES_IN_TITLE else f"{len(names)} runs compared"


def _template_values(stage: History) -> dict[str, Any]:
    log = stage.log
    return {
        "name": stage.name,
        "origin": stage.origin,
        "state": "finished" if stage.run.finished else "unfinished",
        "steps": f"{stage.last_step:,} of {stage.plan.steps or 0:,}",
        "time": timedelta(seconds=round(log.seconds)),
        "speed": f"{log.examples / log.seconds:,.1f}" if log.seconds else "",
        "loss": _format_value("loss", log.last_step["loss"]) if log.last_step else "",
        "evaluation": stage.evaluation,
        "weights": which_weights(stage),
        "scores": scores_of(stage),
        "worst": worst_rows(stage),
        "samples": list(stage.predictions()) if stage.plan.stage.eval.samples else [],
        "plan": describe(stage.plan),
        "notes": [*stage.plan.notes, *_notes_on_lengths(stage)],
        "checkpoints": log.event_counts["checkpoint"],
        "events": [
            {
                "step": line["step"],
                "name": line["event"],
                "trouble": line["event"] in _PROBLEM_EVENTS,
                "details": _format_fields(line),
            }
            for line in log.recent_events
        ],
        "earlier_events": log.earlier_events,
    }


def _notes_on_lengths(stage: History) -> list[str]:
    if stage.clip_seconds() is None:
        return ["its index is not on this machine, so clip lengths are not drawn"]
    return [f"its clip lengths are drawn at speed {stage.clip_speed:g}"] * (stage.clip_speed != 1)


def _format_fields(values: dict[str, Any]) -> str:
    fields = {key: value for key, value in values.items() if key not in ("event", "step", "format_version")}
    return ", ".join(f"{key} {_format_value(key, value)}" for key, value in fields.items() if value not in (None, []))


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, int) and key.endswith("_bytes"):
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
