"""Read the cues of SRT and WebVTT files."""

import html
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lowres.files.text import numbered_lines

SUFFIXES = (".srt", ".vtt")
_TIME = r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,6}))?"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s|$)")
_MAX_HOLD_SECONDS = 0.02
_NOT_A_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b")
_SPEAKER = re.compile(r"<v(?:\.\S*)?\s+([^<>]*)>")
# Only known styling is removed, so that a tag such as <laugh> stays.
_STYLING = re.compile(
    r"</?(?:[ibucv]|font|lang|ruby)(?:[.\s][^<>]*)?>|<rt>.*?</rt>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)


class Cue(NamedTuple):
    line: int
    times: tuple[float, float] | None  # None if they cannot be read
    text: str
    speaker: str | None = None


def read_cues(path: Path, encoding: str | None) -> tuple[list[Cue], bool]:
    """Return a file's cues, and whether they were rolling captions, whose repeated lines have been left out.

    In those, as in YouTube's automatic ones, a cue of a few milliseconds holds a line, and the next cue repeats it.
    """
    kept: list[Cue] = []
    held, rolls = "", False
    for cue in _cues(path, encoding):
        is_instant = cue.times and 0 <= cue.times[1] - cue.times[0] < _MAX_HOLD_SECONDS
        if is_instant and kept and kept[-1].text.endswith(cue.text):
            held, rolls = cue.text, True
        elif (text := cue.text.removeprefix(held).strip()) or not held:
            kept.append(cue._replace(text=text))
            held = ""
    return kept, rolls


def _cues(path: Path, encoding: str | None) -> Iterator[Cue]:
    for first, lines in _blocks(path, encoding):
        at = next((at for at, line in enumerate(lines) if "-->" in line), None)
        if at is None and _NOT_A_CUE.match(lines[0]):
            continue
        if at is None or not (timing := _TIMING.match(lines[at])):
            yield Cue(first + (at or 0), None, "")
            continue
        styled = " ".join(lines[at + 1 :])
        text, speaker = _STYLING.sub("", styled), _SPEAKER.search(styled)
        text = html.unescape(text) if path.suffix.lower() == ".vtt" else text
        times = _seconds(*timing.groups("0")[:4]), _seconds(*timing.groups("0")[4:])
        yield Cue(first + at, times, text.strip(), speaker[1] if speaker else None)


def _blocks(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yield the lines between blank lines, with the first one's number. A second line of times also begins a block."""
    block: list[str] = []
    last = 0
    for number, raw in chain(numbered_lines(path, encoding), [(0, "")]):
        # In WebVTT, a line of spaces does not end a cue.
        line, is_blank = raw.strip(), not raw.strip("\n" if path.suffix.lower() == ".vtt" else None)
        if block and (is_blank or (_TIMING.match(line) and any("-->" in it for it in block))):
            counter = [block.pop()] if line and block[-1].isdecimal() else []
            yield last - len(counter) - len(block) + 1, block
            block = counter
        if line or (block and not is_blank):
            block.append(line)
        last = number


def _seconds(hours: str, minutes: str, seconds: str, fraction: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")
