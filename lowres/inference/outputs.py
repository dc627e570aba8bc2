"""Write the answers of `lowres generate`: as lines, a table or subtitles. Each is written as soon as it is known."""

import csv
import html
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowres.data.predictions import with_columns
from lowres.errors import LowresError, counted
from lowres.files.atomic import write_errors
from lowres.files.locations import absolute, shown
from lowres.files.text import json_line
from lowres.inference.questions import Question, Segment, Transcript

SUBTITLE_SUFFIXES = (".srt", ".vtt")
_NAME = "{name}"
# A spreadsheet would compute a cell that begins so, unless it is a number.
_FORMULA = re.compile(r"(?!-?\d*\.?\d+\Z)\s*[=+\-@]")


class Output(ABC):
    @abstractmethod
    def write(self, question: Question, answer: Transcript) -> None: ...

    def skip(self) -> None:  # noqa: B027
        """Take note of an input that has no answer."""


class Lines(Output):
    """Standard output. Without names, line N is the answer for file N."""

    def __init__(self, *, names: bool, timestamps: bool) -> None:
        self._names, self._timestamps = names, timestamps

    def write(self, question: Question, answer: Transcript) -> None:
        rows = [[question.where or ""] * self._names + [answer.text]]
        if self._timestamps:
            name = _cell(question.fields["audio"])
            rows = [[name, f"{start:.2f}", f"{end:.2f}", text] for start, end, text in _segments(question, answer)]
        for row in rows:
            print("\t".join("\\n".join(cell.splitlines()) for cell in row), flush=True)

    def skip(self) -> None:
        if not (self._names or self._timestamps):
            print(flush=True)


class _Files(Output):
    def __init__(self) -> None:
        self.written: set[Path] = set()

    def _append(self, path: Path, text: str, header: str = "") -> None:
        """Add to a file. An existing one is only replaced once there is an answer to put in it."""
        is_new = path not in self.written
        with write_errors(path, "give --output a writable file on a disk with room"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if is_new else "a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(header * is_new + text)
        self.written.add(path)


class JsonLines(_Files):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def write(self, question: Question, answer: Transcript) -> None:
        segments = [segment._asdict() for segment in _segments(question, answer)]
        self._append(self._path, json_line(_record(question, answer, segments=segments)))


class Table(_Files):
    """CSV, with a row for each input or, with `timestamps`, for each segment."""

    def __init__(self, path: Path, questions: Sequence[Question], *, timestamps: bool) -> None:
        super().__init__()
        self._path, self._timestamps = path, timestamps
        example = Transcript("", [Segment(0, 0, "")], True)
        self._names = list(dict.fromkeys(name for it in questions for name in self._rows(it, example)[0]))

    def write(self, question: Question, answer: Transcript) -> None:
        rows = [[row.get(name) for name in self._names] for row in self._rows(question, answer)]
        self._append(self._path, _as_csv(rows), _as_csv([self._names]))

    def _rows(self, question: Question, answer: Transcript) -> list[dict[str, Any]]:
        if not self._timestamps:
            return [_record(question, answer)]
        segments = _segments(question, answer)
        return [_record(question, answer._replace(text=text), start=start, end=end) for start, end, text in segments]


class Subtitles(_Files):
    """SubRip or WebVTT, with a file for each recording."""

    def __init__(self, pattern: Path, questions: Sequence[Question]) -> None:
        super().__init__()
        self._pattern, self._is_vtt, self._cues = pattern, pattern.suffix.lower() == ".vtt", Counter[Path]()
        recordings = {_cell(it.fields["audio"]): self._path(it) for it in questions}
        if len(recordings) > 1 and _NAME not in str(pattern):
            problem = f"a subtitle file is for one recording, and there are {counted(len(recordings), 'recording')}"
            raise LowresError(problem, fix=f"write one for each, as in --output 'subtitles/{_NAME}{pattern.suffix}'")
        for path, count in Counter(recordings.values()).most_common(1):
            if count > 1:
                same = " and ".join(name for name, it in recordings.items() if it == path)
                raise LowresError(
                    f"{same} would share {shown(path)}", fix="rename one, or give each its own command and --output"
                )

    def write(self, question: Question, answer: Transcript) -> None:
        path, cues = self._path(question), []
        for start, end, text in _segments(question, answer):
            self._cues[path] += 1
            cues.append(f"{self._cues[path]}\n{self._time(start)} --> {self._time(end)}\n{self._escaped(text)}\n\n")
        self._append(path, "".join(cues), "WEBVTT\n\n" * self._is_vtt)

    def _path(self, question: Question) -> Path:
        return Path(str(self._pattern).replace(_NAME, str(question.name.with_suffix(""))))

    def _time(self, seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text if self._is_vtt else text.replace(".", ",")

    def _escaped(self, text: str) -> str:
        """Keep an answer from being read as a tag or a cue. SubRip has no escapes, so it gets a word joiner."""
        line = " ".join(text.split())
        return html.escape(line, quote=False) if self._is_vtt else re.sub(r"[<{\\]|--(?=>)", "\\g<0>\u2060", line)


def require_known_suffix(path: Path) -> None:
    if path.suffix.lower() not in (known := (".jsonl", ".csv", *SUBTITLE_SUFFIXES)):
        raise LowresError(f"--output cannot be `{path}`", fix=f"end its name with one of {', '.join(known)}")
    if _NAME in str(path) and path.suffix.lower() not in SUBTITLE_SUFFIXES:
        raise LowresError(f"{_NAME} is only for subtitles", fix="leave it out; one table holds every answer")


def file_output(path: Path, questions: Sequence[Question], *, timestamps: bool) -> _Files:
    path, suffix = absolute(path), path.suffix.lower()
    if suffix in SUBTITLE_SUFFIXES:
        return Subtitles(path, questions)
    return Table(path, questions, timestamps=timestamps) if suffix == ".csv" else JsonLines(path)


def _segments(question: Question, answer: Transcript) -> list[Segment]:
    """Return the segments with their times in the recording, of which a manifest's row may be a part."""
    offset = question.fields.get("start", 0)
    return [Segment(round(offset + start, 2), round(offset + end, 2), text) for start, end, text in answer.segments]


def _record(question: Question, answer: Transcript, **more: Any) -> dict[str, Any]:
    prediction = answer.text if answer.score is None else answer.score
    own = {**question.fields, "prediction": prediction, "complete": answer.complete, **more}
    return with_columns(own, question.columns)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _as_csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(["'" * bool(_FORMULA.match(it)) + it for it in map(_cell, row)] for row in rows)
    return text.getvalue()
