"""Read any layout's rows as transcripts, each of which may have its own language and task."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lowres.data.fields import Fields, nested_value, text_of
from lowres.data.layouts.base import Layout
from lowres.data.rows import Row

_OTHER_NAMES_FOR_LANGUAGE = ("locale", "lang", "language_code", "source_lang")


@dataclass(frozen=True)
class TranscriptLayout(Layout):
    name: str
    inner: Layout
    language: str
    task: str

    @property
    def keys(self) -> Collection[str]:
        return {*self.inner.keys, self.language, self.task}

    @property
    def texts(self) -> Collection[str]:
        return {*self.inner.texts, self.language, self.task}

    @property
    def times(self) -> Collection[str]:
        return self.inner.times

    def unread(self, fields: Fields) -> list[str]:
        own = self.language, self.task
        return [key for key in self.inner.unread(fields) if not any(f"{it}.".startswith(f"{key}.") for it in own)]

    def notes(self, names: Collection[str]) -> Iterator[str]:
        yield from self.inner.notes(names)
        for name in _OTHER_NAMES_FOR_LANGUAGE:
            if name in names and self.language not in names:
                yield f"`{name}` will not be read, unless named in `data.columns.language`"
        for name in self.inner.prompts:
            if name in names:
                yield f"the prompts in `{name}` are not used: this model learns from audio and transcripts alone"

    def columns(self, fields: Fields) -> Fields:
        return self.inner.columns(fields)

    def row(self, fields: Fields) -> Row:
        own = {name: nested_value(fields, name) for name in (self.language, self.task)}
        language, task = ((text_of(own, name) or "").strip() or None for name in (self.language, self.task))

        def labelled(row: Row) -> Row:
            return row._replace(language=row.language or language, task=task, parts=tuple(map(labelled, row.parts)))

        return labelled(self.inner.row(fields))
