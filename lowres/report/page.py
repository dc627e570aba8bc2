"""Render the report's HTML. The template escapes every value."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import jinja2

from lowres.config.sizes import format_bytes
from lowres.plan.explain import describe
from lowres.report.charts import COLOURS, charts
from lowres.report.history import History
from lowres.version import __version__

_PROBLEM_EVENTS = (
    *("oom", "budget", "overflow", "diverged", "damaged", "leak", "skipped"),
    *("checkpoint_failed", "predictions_failed", "disk_full"),
)


def render(stages: Sequence[History]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lowres.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    described = [_template_values(stage) | {"colour": COLOURS[at % len(COLOURS)]} for at, stage in enumerate(stages)]
    return templates.get_template("page.html").render(
        stages=described, charts=list(charts(stages)), version=__version__
    )


def _template_values(stage: History) -> dict[str, Any]:
    log = stage.log
    no_index = ["its index is not on this machine, so clip lengths are not drawn"] * (stage.clip_seconds() is None)
    return {
        "name": stage.name,
        "state": "finished" if stage.run.finished else "unfinished",
        "steps": f"{stage.last_step:,} of {stage.plan.steps or 0:,}",
        "time": timedelta(seconds=round(log.seconds)),
        "speed": f"{log.examples / log.seconds:,.1f}" if log.seconds else "",
        "loss": _format_value("loss", log.last_step["loss"]) if log.last_step else "",
        "metrics": _format_fields(log.last_evaluation["metrics"]) if log.last_evaluation else "",
        "plan": describe(stage.plan),
        "notes": [*stage.plan.notes, *no_index],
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
        "predictions": stage.predictions(),
    }


def _format_fields(values: dict[str, Any]) -> str:
    fields = {key: value for key, value in values.items() if key not in ("event", "step", "format_version")}
    return ", ".join(f"{key} {_format_value(key, value)}" for key, value in fields.items() if value not in (None, []))


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, int) and key.endswith("_bytes"):
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
