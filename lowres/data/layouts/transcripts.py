"""Read any layout's rows as transcripts, each of which may have its own labels, such as a language or a speaker."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from lowres.data.fields import Fields, nested_value, text_of
from lowres.data.layouts.base import Layout
from lowres.data.rows import Row

_OTHER_NAMES = {
    "language": ("locale", "lang", "language_code", "source_lang"),
    "speaker": ("speaker_id", "speaker_name", "spk", "spk_id", "client_id", "voice"),
}


@dataclass(frozen=True)
class TranscriptLayout(Layout):
    name: str
    inner: Layout
    labels: tuple[tuple[str, str], ...]  # each a field of `Row`, and the key that it is read from

    @property
    def _own(self) -> list[str]:
        return [key for _, key in self.labels]

    @property
    def keys(self) -> Collection[str]:
        return {*self.inner.keys, *self._own}

    @property
    def texts(self) -> Collection[str]:
        return {*self.inner.texts, *self._own}

    @property
    def times(self) -> Collection[str]:
        return self.inner.times

    def unread(self, fields: Fields) -> list[str]:
        own = self._own
        return [key for key in self.inner.unread(fields) if not any(f"{it}.".startswith(f"{key}.") for it in own)]

    def notes(self, names: Collection[str]) -> Iterator[str]:
        yield from self.inner.notes(names)
        for label, key in self.labels:
            for name in _OTHER_NAMES.get(label, ()):
                if name in names and key not in names:
                    yield f"`{name}` will not be read, unless named in `data.columns.{label}`"
        for name in self.inner.prompts:
            if name in names:
                yield f"the prompts in `{name}` are not used: this model learns from audio and transcripts alone"

    def columns(self, fields: Fields) -> Fields:
        return self.inner.columns(fields)

    def row(self, fields: Fields) -> Row:
        own = {key: nested_value(fields, key) for key in self._own}
        values = {label: (text_of(own, key) or "").strip() or None for label, key in self.labels}

        def labelled(row: Row) -> Row:
            labels: dict[str, Any] = {label: getattr(row, label) or value for label, value in values.items()}
            return row._replace(**labels, parts=tuple(map(labelled, row.parts)))

        return labelled(self.inner.row(fields))
