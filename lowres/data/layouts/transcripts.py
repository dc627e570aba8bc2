"""Read any layout's rows as transcripts, each of which may have its own language and task."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lowres.config.stage import Columns
from lowres.data.fields import Fields, normalize_name, text_of
from lowres.data.layouts.base import Layout
from lowres.data.rows import Row


@dataclass(frozen=True)
class TranscriptLayout(Layout):
    name: str
    inner: Layout
    language: str
    task: str

    @classmethod
    def of(cls, inner: Layout, columns: Columns | None) -> "TranscriptLayout":
        language, task = (normalize_name(getattr(columns, role, None) or role) for role in ("language", "task"))
        return cls(inner.name, inner, language, task)

    @property
    def keys(self) -> Collection[str]:
        return {*self.inner.keys, self.language, self.task}

    @property
    def texts(self) -> Collection[str]:
        return {*self.inner.texts, self.language, self.task}

    def notes(self, names: Collection[str]) -> Iterator[str]:
        yield from self.inner.notes(names)
        for name in self.inner.prompts:
            if name in names:
                yield f"the prompts in `{name}` are not used: this model learns from audio and transcripts alone"

    def row(self, fields: Fields) -> Row:
        language, task = ((text_of(fields, name) or "").strip() or None for name in (self.language, self.task))

        def labelled(row: Row) -> Row:
            return row._replace(language=row.language or language, task=task, parts=tuple(map(labelled, row.parts)))

        return labelled(self.inner.row(fields))
