"""Format the scores of the weights that a run ended with."""

from typing import NamedTuple

from lowres.errors import counted
from lowres.report.history import History

_FRACTIONS = ("wer", "cer", "exact_match")


class Score(NamedTuple):
    value: float | None  # None if it was not finite
    text: str
    interval: str
    baseline: str
    cut: str  # how many answers the token limit cut


def is_fraction(stage: History, metric: str) -> bool:
    """Whether a metric is shown as a percentage. A user's task may mean anything by these names."""
    return metric in _FRACTIONS and not stage.plan.stage.task


def scores_of(stage: History) -> dict[str, Score]:
    if not (event := stage.evaluation):
        return {}
    baseline = stage.log.baseline["metrics"] if stage.log.baseline and event["step"] else {}
    intervals = event.get("intervals", {})
    cut = f"{event['cut_answers']:,} of {counted(event['rows'], 'answer')} cut" if "cut_answers" in event else ""
    # Cut answers spoil every score of generated text. They are shown once, with the WER if there is one.
    cut_beside = "wer" if "wer" in event["metrics"] else next(iter(intervals), None)
    return {
        name: Score(
            value,
            _format(stage, name, value),
            " to ".join(_format(stage, name, end) for end in intervals.get(name, ())),
            _format(stage, name, baseline[name]) if name in baseline else "",
            cut if name == cut_beside else "",
        )
        for name, value in event["metrics"].items()
    }


def which_weights(stage: History) -> str:
    """Say which step the scores are of, and why that one."""
    if not (event := stage.evaluation):
        return "not evaluated"
    if stage.best_step:
        return f"step {event['step']:,}, best {stage.plan.stage.eval.best}"
    if not stage.run.finished:
        return f"step {event['step']:,}, unfinished"
    # `data.eval` may have been removed on a resume.
    return f"step {event['step']:,}, {'last' if event['step'] == stage.last_step else 'not the final weights'}"


def _format(stage: History, metric: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.2%}" if is_fraction(stage, metric) else f"{value:#.4g}".removesuffix(".")
