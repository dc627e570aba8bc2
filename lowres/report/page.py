"""The report's HTML. The template escapes all that it is given."""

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

_MOST_EVENTS = 200
_TROUBLE = ("oom", "budget", "overflow", "diverged", "damaged", "checkpoint_failed", "leak", "skipped")
# A long run has thousands, and they have their charts or their count.
_ROUTINE = ("checkpoint", "eval", "probe", "memory")


def render(stages: Sequence[History]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lowres.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    described = [_facts(stage) | {"colour": COLOURS[at % len(COLOURS)]} for at, stage in enumerate(stages)]
    return templates.get_template("page.html").render(
        stages=described, charts=list(charts(stages)), version=__version__
    )


def _facts(stage: History) -> dict[str, Any]:
    seconds, evaluations = stage.column("seconds").sum(), stage.named("eval")
    events = [line for line in stage.events if line["event"] not in _ROUTINE]
    no_index = ["its index is not on this machine, so clip lengths are not drawn"] * (stage.clip_seconds() is None)
    return {
        "name": stage.name,
        "state": "finished" if stage.run.finished else "unfinished",
        "steps": f"{stage.last_step:,} of {stage.plan.steps or 0:,}",
        "time": timedelta(seconds=round(seconds)),
        "speed": f"{stage.column('examples').sum() / seconds:,.1f}" if seconds else "",
        "loss": _shown("loss", stage.steps[-1]["loss"]) if stage.steps else "",
        "metrics": _listed(evaluations[-1]["metrics"]) if evaluations else "",
        "plan": describe(stage.plan),
        "notes": [*stage.plan.notes, *no_index],
        "checkpoints": len(stage.named("checkpoint")),
        "events": [
            {
                "step": line["step"],
                "name": line["event"],
                "trouble": line["event"] in _TROUBLE,
                "details": _listed(line),
            }
            for line in events[-_MOST_EVENTS:]
        ],
        "earlier_events": max(0, len(events) - _MOST_EVENTS),
        "predictions": stage.predictions(),
    }


def _listed(values: dict[str, Any]) -> str:
    told = {key: value for key, value in values.items() if key not in ("event", "step", "format_version")}
    return ", ".join(f"{key} {_shown(key, value)}" for key, value in told.items() if value not in (None, []))


def _shown(key: str, value: Any) -> str:
    if isinstance(value, int) and key.endswith("_bytes"):
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
