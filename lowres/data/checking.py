"""A stage's data, checked: what `lowres data check` shows, and what every launch begins with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from lowres.config.stage import DataSpec
from lowres.data import problems
from lowres.data.examples import RowTokenizer
from lowres.data.index import Index, IndexPart, store
from lowres.data.indexing import Indexed, indexed
from lowres.data.manifest import manifests_in
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.stamps import digest

# Of a file that a task reads by itself.
TASK_FORMAT = "task"


@dataclass(frozen=True)
class CheckedData:
    spec: DataSpec
    manifests: list[Indexed]
    weights: list[float]

    @cached_property
    def index(self) -> Index:
        pairs = zip(self.manifests, self.weights, strict=True)
        return Index(store([IndexPart(manifest.table, manifest.file, weight) for manifest, weight in pairs]))

    @property
    def fingerprint(self) -> str:
        own = [manifest.fingerprint for manifest in self.manifests]
        return own[0] if self.weights == [1] else digest([own, self.weights])[:16]

    @property
    def notes(self) -> list[str]:
        found = [manifest.problems for manifest in self.manifests]
        on_files = [f"{shown(Path(manifest.file))}: {note}" for manifest in self.manifests for note in manifest.notes]
        read_here = all(manifest.format != TASK_FORMAT for manifest in self.manifests)
        if read_here and len(self.index) and not self.index.column("samples").any():
            on_files.append("warning: no row has any audio; if they should, name its key in `data.columns`")
        return on_files + problems.notes_on(found, self.spec)

    def refusal(self) -> LowresError | None:
        if error := problems.refusal([manifest.problems for manifest in self.manifests], self.spec):
            return error
        for manifest in self.manifests:
            if not manifest.rows:
                text = "\n".join(["no rows are left to use", *problems.notes_on([manifest.problems], self.spec)])
                return LowresError(text, where=shown(Path(manifest.file)), fix="add or mend rows")
        return None


def check(
    spec: DataSpec,
    split: Literal["train", "eval"],
    tokenizer: RowTokenizer | None,
    tokenizer_digest: str,
    *,
    keeps_text: bool = False,
) -> CheckedData:
    """Evaluation's text is always kept."""
    require_unweighted(spec, split)
    sources = [manifest for source in spec.sources(split) for manifest in manifests_in(source)]
    keeps_text |= split == "eval"
    manifests = [indexed(source, spec, tokenizer, tokenizer_digest, keeps_text=keeps_text) for source in sources]
    return CheckedData(spec, manifests, [source.weight for source in sources])


def require_unweighted(spec: DataSpec, split: Literal["train", "eval"]) -> None:
    if split == "eval" and any(source.weight != 1 for source in spec.sources(split)):
        raise LowresError("`data.eval` takes no weights: each row counts once", key="data.eval", fix="remove them")
