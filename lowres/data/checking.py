"""Check a stage's data. `lowres data check` shows the result, and every launch starts with this check."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lowres.config.stage import DataSpec
from lowres.data import problems
from lowres.data.examples import RowTokenizer
from lowres.data.fields import normalize_name
from lowres.data.index import Index, IndexPart, store
from lowres.data.indexing import Indexed, indexed
from lowres.data.layouts.turns import around_clip, stray_mark
from lowres.data.recording_tables import EarlierCheck, manifest_number
from lowres.data.sources import manifests_in
from lowres.data.split import split_manifests
from lowres.data.unread import note_on_unread
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.files.stamps import digest

# The format name for a file that a user's task reads by itself.
TASK_FORMAT = "task"


@dataclass(frozen=True)
class CheckedData:
    spec: DataSpec
    manifests: list[Indexed]
    weights: list[float]
    limits: dict[str, float] = field(default_factory=dict)  # the largest `data.max_seconds` and so on for this model
    more_notes: list[str] = field(default_factory=list)
    copies: list[list[Indexed]] = field(default_factory=list)  # with `data.augment.speed`, the manifests at each speed
    unsplit: str | None = None  # with `data.eval_fraction`, the `content` of both splits together

    @cached_property
    def index(self) -> Index:
        copies = self.copies or [self.manifests]
        pairs = (pair for manifests in copies for pair in zip(manifests, self.weights, strict=True))
        return Index(store([IndexPart(it.table, it.file, weight) for it, weight in pairs], len(copies)))

    def part(self, split: Literal["train", "eval"], *, whole_recordings: bool = False) -> "CheckedData":
        """Return this split's rows, if both splits are in these files because of `data.eval_fraction`."""
        if not (self.spec.eval_fraction and all(manifest.rows for manifest in self.manifests)):
            return self
        manifests, note = split_manifests(self.manifests, self.spec, split, whole_recordings=whole_recordings)
        weights = self.weights if split == "train" else [1.0] * len(manifests)
        notes = [*self.more_notes, note]
        return replace(self, manifests=manifests, weights=weights, more_notes=notes, unsplit=self.content)

    @property
    def fingerprint(self) -> str:
        parts = [manifest.fingerprint for manifest in self.manifests]
        return parts[0] if self.weights == [1] else digest([parts, self.weights])[:16]

    @property
    def content(self) -> str:
        return digest([[manifest.content for manifest in self.manifests], self.weights])

    @property
    def mostly_gone_bad(self) -> bool:
        return 2 * sum(it.gone_bad for it in self.manifests) > sum(it.usable_files for it in self.manifests)

    @property
    def notes(self) -> list[str]:
        files = defaultdict(list)  # by note, since the shards of a data set all have the same ones
        for manifest in self.manifests:
            unread = self._unread(manifest)
            for text in [*manifest.notes, *([note_on_unread(unread, manifest.format)] if unread else [])]:
                files[text].append(shown(Path(manifest.file)))
        file_notes = [
            f"{first}{f' and {len(others):,} more' * bool(others)}: {text}" for text, (first, *others) in files.items()
        ]
        found = problems.problem_notes([it.problems for it in self.manifests], self.spec)
        return [*file_notes, *(f"warning: {text}" for text in self._warnings()), *self.more_notes, *found]

    def file_warnings(self) -> Iterator[dict[str, Any]]:
        """Yield the warnings that are about whole files, with the fields of a row's `Problem`."""
        for manifest in self.manifests:
            for key, row in self._unread(manifest).items():
                yield {
                    "file": manifest.file,
                    "row": row,
                    "reason": f"`{key}` is not read",
                    "kind": "unread",
                    "key": key,
                }
            for text in [*manifest.notes, *(self._warnings() if manifest is self.manifests[0] else ())]:
                yield {"file": manifest.file, "row": None, "reason": text, "kind": "note"}

    def _unread(self, manifest: Indexed) -> dict[str, int]:
        return {
            key: row for key, row in manifest.unread.items() if key != normalize_name(self.spec.eval_split_by or " ")
        }

    def _warnings(self) -> Iterator[str]:
        if any(manifest.format == TASK_FORMAT for manifest in self.manifests):
            return
        rows = len(self.index) // self.index.copies
        without_audio = np.flatnonzero(self.index.column("samples")[:rows] == 0)
        if rows and len(without_audio) == rows:
            yield "no row has any audio; if they should, name its key with `data.columns: {audio: NAME}`"
        elif len(without_audio):
            first = ", ".join(f"{shown(Path(it['file']))}:{it['row']}" for it in self.index.take(without_audio[:3]))
            yield f"there is only text, and no audio, in {counted(len(without_audio), 'row')}, such as {first}"
        for prompt in dict.fromkeys(it.prompt for split in self.spec.splits for it in self.spec.sources(split)):
            if mark := stray_mark(*around_clip(prompt or "")):
                yield f"`{mark}` in `data.prompt` is kept as text; to place the clip, write <audio>"

    def refusal(self) -> LowresError | None:
        """Return the error that prevents using this data, or None if it is usable."""
        found, can_skip = (
            [it.problems for it in self.manifests],
            all(it.rows or it.in_other_split for it in self.manifests),
        )
        if error := problems.refusal(found, self.spec, self.limits, can_skip=can_skip):
            return error
        for manifest in self.manifests:
            if not (manifest.rows or manifest.in_other_split):
                text = "\n".join(["no rows are left to use", *problems.problem_notes([manifest.problems], self.spec)])
                return LowresError(text, where=shown(Path(manifest.file)), fix="add rows, or fix the unusable ones")
        return None


def check(
    spec: DataSpec,
    split: Literal["train", "eval"],
    tokenizer: RowTokenizer | None = None,
    tokenizer_digest: str = "",
    *,
    keeps_text: bool = False,
    earlier: Path | None = None,
) -> CheckedData:
    """Check and index one split's manifests. The text of the `eval` split is kept even without `keeps_text`.

    With a run's `earlier` table of recordings, the rows are those that were usable when that run began.
    """
    require_unweighted(spec, split)
    sources = [manifest for source in spec.sources(split) for manifest in manifests_in(source)]
    keeps_text |= split == "eval" or bool(spec.eval_fraction)
    listed_in = "train" if spec.eval_fraction else split
    index = partial(indexed, spec=spec, tokenizer=tokenizer, tokenizer_digest=tokenizer_digest, keeps_text=keeps_text)
    manifests = [
        index(it, earlier=EarlierCheck(earlier, manifest_number(listed_in, at)) if earlier else None)
        for at, it in enumerate(sources)
    ]
    # Audio between a recording's segments is taken as silence, so no segment may be missing from it.
    whole_recordings = bool(tokenizer and tokenizer.reading.times)
    return CheckedData(spec, manifests, [it.weight for it in sources]).part(split, whole_recordings=whole_recordings)


def require_unweighted(spec: DataSpec, split: Literal["train", "eval"]) -> None:
    if split == "eval" and spec.eval and any(source.weight != 1 for source in spec.sources(split)):
        raise LowresError("`data.eval` takes no weights: each row counts once", key="data.eval", fix="remove them")
