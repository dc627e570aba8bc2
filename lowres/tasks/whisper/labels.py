"""Turn rows into Whisper's labels, and check their length. Imports no torch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from pyarrow import compute

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec, ModelSpec, SpeechTask
from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.checking import CheckedData, check
from lowres.data.examples import Tokens
from lowres.data.index import Example, Index
from lowres.data.rows import BadRowError, Reading, Row
from lowres.errors import LowresError, counted
from lowres.files.stamps import digest
from lowres.models.token_backends import RustTokenizer
from lowres.models.whisper.vocabulary import ENGLISH, SAMPLES_PER_TICK, UnknownLanguageError, Vocabulary, separator
from lowres.tasks.whisper.windows import WindowRules, gathered

_ANY_LENGTH = 1e14  # seconds


class LabelRules(Schema):
    """All that is needed from the model to make a row's labels."""

    vocabulary: Vocabulary
    model: ModelSpec

    def require_usable(self, spec: DataSpec) -> None:
        self.vocabulary.require_usable(self.model)
        if spec.too_long == "truncate":
            problem = "`data.too_long: truncate` would teach Whisper to invent words or to leave them out"
            raise LowresError(problem, key="data.too_long", fix="use `skip`, or split the long rows into segments")

    def check(self, spec: DataSpec, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        """Check and index a split. A row for evaluation may be of any length."""
        self.require_usable(spec)
        vocabulary, trains = self.vocabulary, split == "train"
        limited = trains or spec.eval_fraction  # a dev set is held out of the rows that could be trained on
        seconds = min(spec.max_seconds, vocabulary.window_samples / SAMPLE_RATE) if limited else _ANY_LENGTH
        max_labels = min(spec.max_tokens, vocabulary.max_labels)
        labelling = self.model.model_dump(include={"language", "language_tokens", "task", "timestamps"})
        key = digest([vocabulary.model_dump(), labelling, max_labels])
        data = check(spec.changed(max_seconds=seconds), split, _RowLabeller(self, max_labels), key, earlier=earlier)
        manifests = data.manifests
        if self.model.timestamps:
            samples = min(round(seconds * SAMPLE_RATE), vocabulary.window_samples)
            rules = WindowRules(samples, max_labels, self.model.previous_text_share * trains, cuts_segments=trains)
            manifests = [gathered(manifest, vocabulary, rules) for manifest in manifests]
        limits = {"data.max_seconds": vocabulary.window_samples / SAMPLE_RATE, "data.max_tokens": vocabulary.max_labels}
        data = replace(data, manifests=manifests, limits=limits)
        return replace(data, more_notes=[*data.more_notes, *self._notes(data.index, split)])

    def at_speed(self, example: dict[str, Any], speed: float) -> Example | None:
        """Move the time tokens of an example whose clip has a new speed. Return None if it is longer than a window."""
        vocabulary, first = self.vocabulary, self.vocabulary.time(0)
        if example["samples"] > vocabulary.window_samples:
            return None

        def moved(token: int) -> int:
            samples = round((token - first) * SAMPLES_PER_TICK / speed)
            return token if token < first else vocabulary.time(min(samples, vocabulary.window_samples))

        return example | {"pieces": [list(map(moved, piece)) for piece in example["pieces"]]}

    def spelling(self) -> Callable[[list[int]], str]:
        """Return a function that spells out token ids, special ones included."""
        tokenizer, first = RustTokenizer(self.vocabulary.tokenizer), self.vocabulary.time(0)

        def spelt(is_time: bool, ids: list[int]) -> str:
            seconds = ((token - first) * SAMPLES_PER_TICK / SAMPLE_RATE for token in ids)
            return "".join(f"<|{it:.2f}|>" for it in seconds) if is_time else tokenizer.text(ids)

        return lambda ids: "".join(spelt(is_time, list(run)) for is_time, run in groupby(ids, first.__le__))

    def _headers(self, index: Index) -> Counter[tuple[str, str]]:
        """Count the examples in each language and task."""
        counts = Counter[tuple[str, str]]()
        for pieces in index.cells("pieces", np.arange(len(index))):
            starts = compute.list_slice(compute.list_element(pieces, 1), 0, 2).flatten().to_numpy().reshape(-1, 2)
            for header, count in zip(*np.unique(starts, axis=0, return_counts=True), strict=True):
                counts[self.vocabulary.header_of(header.tolist())] += int(count)
        return counts

    def _notes(self, index: Index, split: str) -> Iterator[str]:
        if self.vocabulary.languages and len(index):
            counts = [f"{count:,} to {task} `{code}`" for (code, task), count in self._headers(index).most_common()]
            yield f"the examples of `data.{split}`: {', '.join(counts)}"
        if long := int((index.column("targets") == 0).sum()):
            window = f"{self.vocabulary.window_samples / SAMPLE_RATE:g} s"
            yield f"{counted(long, 'row')} over {window} will be transcribed, but left out of the loss"


class _RowLabeller:
    """A row's pieces are the start token, and then its labels: the header, the text and the end token."""

    features_shape = None

    def __init__(self, rules: LabelRules, max_labels: int) -> None:
        self._vocabulary, self._model, self._max_labels = rules.vocabulary, rules.model, max_labels
        self.reading = Reading(transcripts=True, times=rules.model.timestamps)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> RustTokenizer:
        return RustTokenizer(self._vocabulary.tokenizer)

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens:
        vocabulary, timed = self._vocabulary, self._model.timestamps
        if len(clips) != 1 or len(row.exchanges) != 1:
            raise BadRowError("Whisper takes one clip and its transcript in a row")
        language, task, text = self._language(row), self._task(row), row.exchanges[0].response
        labels = vocabulary.header(language, task, timestamps=timed)
        if clips[0].samples > vocabulary.window_samples:  # only evaluation lets it through
            return Tokens([[vocabulary.start], labels], 0, 0, 1)
        if timed:
            ids = self._text_ids(separator(language, task) + text.strip()) if text.strip() else []
            labels += [vocabulary.time(0), *ids, *[vocabulary.time(clips[0].samples)] * bool(ids)]
        else:
            labels += self._text_ids(text)
        labels.append(vocabulary.end)
        too_long = None
        if len(labels) > self._max_labels:
            limit = "Whisper takes" if self._max_labels == vocabulary.max_labels else "`data.max_tokens` is"
            too_long = f"it has {len(labels)} labels, special tokens included, and {limit} {self._max_labels}"
        return Tokens([[vocabulary.start], labels], 0, len(labels), 1, too_long=too_long, needs_tokens=len(labels))

    def _text_ids(self, text: str) -> list[int]:
        ids = self._tokenizer.ids(text)
        if special := [token for token in ids if token >= self._vocabulary.end]:
            if special[0] > self._vocabulary.time(self._vocabulary.window_samples):
                raise BadRowError(
                    f"its text holds `{self._tokenizer.text(special[:1])}`, which the tokenizer has after the time "
                    "tokens; use the original Whisper's tokenizer files, and add it to `model.new_tokens`"
                )
            raise BadRowError(
                f"its text holds Whisper's token `{self._tokenizer.text(special[:1])}`; remove it, since lowres adds "
                "those tokens itself, and takes times from `offset` and `duration`"
            )
        return ids

    def _language(self, row: Row) -> str:
        name = row.language or self._model.language or (None if self._vocabulary.languages else ENGLISH)
        if name is None:
            raise BadRowError("it has no `language`; set `model.language` for such rows")
        try:
            return self._vocabulary.language_code(name, self._model.language_tokens)
        except UnknownLanguageError as error:
            raise BadRowError(f"{error.problem}; {error.fix}") from error

    def _task(self, row: Row) -> str:
        task = (row.task or self._model.task).lower()
        if task not in (allowed := list(self._vocabulary.tasks) or get_args(SpeechTask)[:1]):
            raise BadRowError(
                f"its `task` is `{task[:30]}`, and this Whisper can only {' or '.join(allowed)}; if that column is "
                "for something else, rename it, or name another with `data.columns.task`"
            )
        return task
