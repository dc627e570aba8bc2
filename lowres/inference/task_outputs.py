"""Write what a user's task generates: text and scores as any other answers, and sound as WAV files."""

import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from lowres.data.wav_files import write_wav
from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.inference.outputs import SUBTITLE_SUFFIXES, Lines, file_output, require_known_suffix
from lowres.inference.questions import Question, Sound, Transcript

_TABLE_SUFFIXES = (".jsonl", ".csv")


class TaskOutput:
    """Only its first result tells what a task generates, so `--output` may be a table or a folder."""

    def __init__(self, path: Path | None, questions: Sequence[Question], *, names: bool) -> None:
        self._lines, self._table, self._folder = Lines(names=names, timestamps=False), None, None
        if path and path.suffix.lower() in (*SUBTITLE_SUFFIXES, ".wav"):
            fix = "name a .jsonl or .csv file for text and scores, or a folder for sound"
            raise LowresError(f"for a task, --output cannot be `{path}`", fix=fix)
        if path and path.suffix.lower() in _TABLE_SUFFIXES:
            require_known_suffix(path)
            self._table = file_output(path, questions, timestamps=False)
        elif path:
            self._folder = absolute(path)
        self._sound_files = _sound_files(self._folder, questions) if self._folder else {}

    @property
    def written(self) -> set[Path]:
        return self._table.written if self._table else set()

    def write(self, question: Question, result: str | float | Sound) -> None:
        if isinstance(result, Sound):
            if not self._folder:
                raise LowresError("this task generates sound", fix="name a folder for it with --output DIR")
            write_wav(path := self._sound_files[id(question)], *result)
            self._lines.write(question, Transcript(shown(path), [], True))
        elif self._folder:
            fix = "leave out --output, or end its name with .jsonl or .csv"
            raise LowresError("--output names a folder for sound, and this task generates none", fix=fix)
        else:
            answer = Transcript(str(result), [], True, None if isinstance(result, str) else result)
            (self._table or self._lines).write(question, answer)

    def skip(self) -> None:
        (self._table or self._lines).skip()


def _sound_files(folder: Path, questions: Sequence[Question]) -> dict[int, Path]:
    """Name a file after each question's recording, and number those that would share one. None may exist yet."""
    files: dict[Path, int] = {}
    names: dict[Path, Iterator[str]] = {}
    for question in questions:
        stem = folder / question.name.with_suffix("")
        path = next(path for path in map(Path, names.setdefault(stem, _names(stem))) if path not in files)
        if os.path.lexists(path):
            raise LowresError(
                "the sound would overwrite this file", where=shown(path), fix="give --output a new folder"
            )
        files[path] = id(question)
    return {key: path for path, key in files.items()}


def _names(stem: Path) -> Iterator[str]:
    yield f"{stem}.wav"
    yield from (f"{stem}-{number}.wav" for number in count(2))
