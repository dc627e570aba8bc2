"""Read a Kaldi data folder: `wav.scp`, `text`, and optionally `segments` and `utt2spk`."""

import re
from collections.abc import Iterator
from pathlib import Path

from lowres.data.fields import KEEP_EMPTY_HINT, Fields, seconds_of
from lowres.data.problems import Problem
from lowres.data.row_columns import as_columns
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import numbered_lines

FILES = ("wav.scp", "text", "segments", "utt2spk")


def listing(folder: Path) -> Path:
    """Return the file that has one line for each utterance."""
    return folder / ("segments" if (folder / "segments").is_file() else "wav.scp")


def rows(folder: Path, prompt: str, reading: Reading) -> Iterator[tuple[int, Row | BadRowError] | Problem]:
    if not ((has_text := (folder / "text").is_file()) or reading.unanswered):
        raise LowresError("this Kaldi folder has no `text`", where=shown(folder), fix="add the transcripts")
    recordings, texts = _table(folder / "wav.scp"), _table(folder / "text") if has_text else {}
    speakers = _table(folder / "utt2spk") if reading.columns and (folder / "utt2spk").is_file() else {}
    segmented = listing(folder).name == "segments"
    for utterance, (number, rest) in (_table(listing(folder)) if segmented else recordings).items():
        line, text = texts.pop(utterance, (0, ""))
        try:
            segment = _segment(rest.split(), recordings) if segmented else Segment(_audio_source(rest))
            if not (text or (line and reading.keeps_empty) or reading.unanswered):
                problem = f"`text` has no transcript for {utterance}{KEEP_EMPTY_HINT if line else ''}"
                raise BadRowError(problem).about(segment)
            names = {"id": utterance} | ({"speaker": speakers[utterance][1]} if utterance in speakers else {})
            columns = as_columns(names) if reading.columns else None
            yield number, Row((segment,), (Exchange(("", prompt), text),), columns=columns)
        except BadRowError as error:
            yield number, error
    for utterance, (number, _) in texts.items():
        yield Problem(str(folder / "text"), number, f"`{listing(folder).name}` has no line for {utterance}")


def _table(path: Path) -> dict[str, tuple[int, str]]:
    table: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(path):
        if not (words := line.strip().split(maxsplit=1)):
            continue
        if words[0] in table:
            problem = f"{words[0]} is also on line {table[words[0]][0]}"
            raise LowresError(problem, where=f"{shown(path)}:{number}", fix="keep one of the two")
        table[words[0]] = number, "".join(words[1:])
    return table


def _segment(words: list[str], recordings: dict[str, tuple[int, str]]) -> Segment:
    if len(words) not in (1, 3, 4) or not all(map(str.isdecimal, words[3:])):
        raise BadRowError("expected an utterance, a recording, a start, an end and perhaps a channel")
    if words[0] not in recordings:
        raise BadRowError(f"`wav.scp` has no line for {words[0]}")
    times: Fields = dict(zip(("start", "end"), words[1:], strict=False))
    start, end = seconds_of(times, "start"), seconds_of(times, "end")
    duration = None if start is None or end is None or end == -1 else end - start  # -1 is the recording's end
    return Segment(_audio_source(recordings[words[0]][1]), start, duration, int(words[3]) if words[3:] else None)


def _audio_source(entry: str) -> AudioSource:
    if entry.endswith("|"):
        return AudioSource(entry[:-1].strip(), is_command=True)
    if re.search(r"\.ark:\d+$", entry):
        raise BadRowError("audio inside a Kaldi archive is not supported; list the files that it was made from")
    if not entry:
        raise BadRowError("`wav.scp` gives no path")
    return AudioSource(entry)
