"""Read a Kaldi data folder: `wav.scp`, `text`, and optionally `segments` and `utt2spk`."""

import re
from pathlib import Path

from lowres.data.containers.base import Manifest, Records, Transcripts
from lowres.data.fields import Fields, time_of
from lowres.data.problems import Problem
from lowres.data.rows import AudioSource, BadRowError, Segment
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import numbered_lines

FILES = ("wav.scp", "text", "segments", "utt2spk")
_OTHER_FILE = re.compile(r"(utt|reco|spk)2\w+|text[._].*|prompts?|.*\.scp")


def files_in(folder: Path) -> list[Path]:
    """Return the files that are read, whether they exist or not, and then Kaldi's others."""
    others = (path for path in sorted(folder.glob("*")) if path.name not in FILES and _OTHER_FILE.fullmatch(path.name))
    return [*(folder / name for name in FILES), *others]


def open_kaldi(folder: Path, encoding: str | None, transcripts: Transcripts) -> Manifest:
    if not ((folder / "text").is_file() or transcripts.reading.unanswered):
        fix = "add that file, with a line for each utterance: its id, a space and its transcript"
        raise LowresError("this Kaldi folder has no `text`", where=shown(folder), fix=fix)
    listing = folder / ("segments" if (folder / "segments").is_file() else "wav.scp")
    unread = [path.name for path in files_in(folder)[len(FILES) :]]
    return Manifest(listing, "kaldi", _rows(listing, encoding, transcripts), unread=unread)


def _rows(listing: Path, encoding: str | None, transcripts: Transcripts) -> Records:
    """`listing` is the file that has one line for each utterance."""

    def table(name: str) -> dict[str, tuple[int, str]]:
        return keyed_lines(listing.with_name(name), encoding) if listing.with_name(name).is_file() else {}

    recordings, texts = table("wav.scp"), table("text")
    speakers = table("utt2spk") if transcripts.reading.columns or transcripts.reading.speakers else {}
    segmented = listing.name == "segments"
    for utterance, (number, rest) in (table("segments") if segmented else recordings).items():
        _, text = texts.pop(utterance, (0, None))
        try:
            segment = _segment(rest.split(), recordings) if segmented else Segment(_audio_source(rest))
        except BadRowError as error:
            yield number, error
            continue
        columns = {"id": utterance} | ({"speaker": speakers[utterance][1]} if utterance in speakers else {})
        yield number, transcripts.row(segment, text, f"`text` has no transcript for {utterance}", columns)
    for utterance, (number, _) in texts.items():
        yield Problem(str(listing.with_name("text")), number, f"`{listing.name}` has no line for {utterance}")


def keyed_lines(path: Path, encoding: str | None) -> dict[str, tuple[int, str]]:
    """Return each line's number and the rest of its text, by its first word."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(path, encoding):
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
    start, end = time_of(times, "start"), time_of(times, "end")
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
