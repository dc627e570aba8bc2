"""Read fairseq's wav2vec manifests: a TSV of a root folder and then files, with their texts in a file beside it."""

import re
from itertools import zip_longest
from pathlib import Path

from lowres.data.containers.base import Manifest, Records, Transcripts
from lowres.data.rows import AudioSource, BadRowError, Samples, Segment
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import numbered_lines

_START = re.compile(r"[^\t\n]+\t?\n[^\t\n]+\.\w+\t\d+\s*(\n|$)")


def is_fairseq(start: str) -> bool:
    return bool(_START.match(start))


def text_files(path: Path) -> list[Path]:
    """The words, and else the same spelt out in letters."""
    return [path.with_suffix(".wrd"), path.with_suffix(".ltr")]


def open_fairseq(path: Path, encoding: str | None, transcripts: Transcripts) -> Manifest:
    texts = next(filter(Path.is_file, text_files(path)), None)
    if texts is None and not transcripts.reading.unanswered:
        fix = f"put them in {text_files(path)[0].name} beside it, a line for each audio file"
        raise LowresError("this fairseq manifest has no transcripts", fix=fix)
    (_, root), *files = ((number, line.strip()) for number, line in numbered_lines(path, encoding) if line.strip())
    lines = [line.strip() for _, line in numbered_lines(texts, encoding)] if texts else []
    if texts and (len(lines) < len(files) or any(lines[len(files) :])):
        problem = f"it has {len(lines):,} lines for the {len(files):,} audio files of {path.name}"
        raise LowresError(problem, where=shown(texts), fix="give it one line for each, in the same order")
    if texts and texts.suffix == ".ltr":
        lines = [line.replace(" ", "").replace("|", " ").strip() for line in lines]

    def rows() -> Records:
        for (number, line), text in zip_longest(files, lines[: len(files)]):
            name, _, samples = line.rpartition("\t")
            if not samples.isdecimal():
                yield number, BadRowError("expected a path, a tab and a number of samples")
                continue
            origin = AudioSource(name if name.startswith("/") else f"{root.rstrip('/')}/{name}")
            yield number, transcripts.row(Segment(origin, None, Samples(samples)), text, "its text is empty", {})

    return Manifest(path, "fairseq", rows())
