"""Compare the runs that are alternatives to one another."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from lowres.report.history import History
from lowres.report.scores import Score, scores_of
from lowres.report.settings import differing_settings
from lowres.scoring.metrics import HIGHER_IS_BETTER, METRICS


class MetricRow(NamedTuple):
    name: str
    scores: list[Score | None]  # for each run
    higher_is_better: bool | None  # None if that is not known
    best: float | None  # None if no run is marked


class Comparison(NamedTuple):
    settings: dict[str, list[str]]
    metrics: list[MetricRow]
    warnings: list[str]


def alternatives(stages: Sequence[History]) -> list[History]:
    """Return the runs for which there is another that is neither their ancestor nor their descendant."""
    lines = {stage: {stage, *stage.ancestors()} for stage in stages}
    return [it for it in stages if any(it not in lines[other] and other not in lines[it] for other in stages)]


def compare(stages: Sequence[History]) -> Comparison:
    scores, rows, warnings = [scores_of(stage) for stage in stages], [], []
    for name in dict.fromkeys(name for it in scores for name in it):
        scored = [stage for stage, it in zip(stages, scores, strict=True) if name in it]
        values = [value for it in scores if name in it and (value := it[name].value) is not None]
        higher, obstacles = _higher_is_better(scored, name), list(_why_not_comparable(scored, name))
        has_best = higher is not None and not obstacles and len(set(values)) > 1
        best = (max if higher else min)(values) if has_best else None
        rows.append(MetricRow(name, [it.get(name) for it in scores], higher, best))
        warnings += obstacles
    return Comparison(differing_settings(stages), rows, list(dict.fromkeys(warnings)))


def _higher_is_better(stages: Sequence[History], metric: str) -> bool | None:
    known = metric == "loss" or (metric in METRICS and not any(stage.plan.stage.task for stage in stages))
    return metric in HIGHER_IS_BETTER if known else None


def _why_not_comparable(stages: Sequence[History], metric: str) -> Iterator[str]:
    # Earlier releases recorded only a fingerprint of the rows.
    by_content = all("data.eval" in stage.plan.record.contents for stage in stages)
    if groups := _groups(stages, _rows_content if by_content else _rows_fingerprint):
        yield f"These runs were evaluated on different rows, so their scores do not compare: {groups}."
    if metric == "loss":
        if groups := _groups(stages, _predicts_with):
            yield f"These runs have different models or tasks, so their losses may not compare: {groups}."
    elif groups := _groups(stages, _normalizer, named=True):
        yield f"These runs differ in eval.normalizer, so the scores of their answers do not compare: {groups}."


def _groups(stages: Sequence[History], key: Callable[[History], Hashable], *, named: bool = False) -> str:
    """List the runs by their key, or return an empty text if they all have the same."""
    groups: dict[Hashable, list[str]] = {}
    for stage in stages:
        groups.setdefault(key(stage), []).append(stage.name)
    texts = [", ".join(names) + f" ({value})" * named for value, names in groups.items()]
    return " against ".join(texts) if len(groups) > 1 else ""


def _rows_content(stage: History) -> str:
    return stage.plan.record.contents["data.eval"]


def _rows_fingerprint(stage: History) -> str | None:
    return stage.plan.eval_data.fingerprint if stage.plan.eval_data else None


def _predicts_with(stage: History) -> Hashable:
    """Identify what a loss is a mean over: a user's task, or a model's tokens."""
    record = stage.plan.record
    key = "pretrained" if record.model.pretrained else "llm"
    return record.task or record.learnt.get(f"model.{key}")


def _normalizer(stage: History) -> str:
    """The releases that did not log `rows` also normalized text in another way."""
    is_current = stage.plan.stage.task or "rows" in (stage.evaluation or {})
    return stage.plan.stage.eval.normalizer if is_current else "that of an earlier release"
