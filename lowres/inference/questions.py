"""What a trained model is asked, and what it answers. Imports no torch."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowres.data.audio import Clip, whole
from lowres.data.decoders import are_usable
from lowres.data.layouts.turns import around_clip
from lowres.data.rows import Exchange, Row
from lowres.errors import LowresError, suggest
from lowres.files.locations import shown
from lowres.run.folder import ModelRecord

DEFAULT_BATCH_SIZE = 8
Audio = str | PathLike[str] | np.ndarray


class Question(NamedTuple):
    audio: tuple[Clip | np.ndarray, ...]  # a conversation may have any number of clips
    row: Row  # its text, language and task; only a user's task sees the last response
    where: str | None  # the audio file, or the manifest and its line
    fields: Mapping[str, Any] = {}  # what identifies it in an output file
    columns: Mapping[str, Any] = {}  # of the manifest
    name: Path = Path()  # of its recording, below the folder that the user gave
    input: str | None = None  # for LTU-AS: the spoken words, if its manifest or the user gives them


class Decoding(NamedTuple):
    language: str | None = None
    task: str | None = None
    max_new_tokens: int | None = None
    num_beams: int = 1
    batch_size: int = DEFAULT_BATCH_SIZE
    max_seconds: float | None = None  # a longer recording is cut at its pauses
    input: str | None = None  # for LTU-AS: the spoken words of the questions that have none
    transcriber: str | None = None  # for LTU-AS: the Whisper that finds them otherwise
    timestamps: bool = False  # Whisper predicts times, even if it was not trained to
    subtitles: bool = False  # the segments should be short

    @classmethod
    def of(cls, options: Mapping[str, Any], *, timestamps: bool = False) -> "Decoding":
        """Make one from the keyword arguments of a Python call."""
        known = [name for name in cls._fields if name not in ("timestamps", "subtitles")]
        for name in options.keys() - known:
            raise LowresError(f"there is no option `{name}`", fix=suggest(name, known))
        plain = {name: it.item() if isinstance(it, np.generic) else it for name, it in options.items()}
        return cls(**plain, timestamps=timestamps)

    def require_valid(self) -> None:
        for name in ("max_new_tokens", "num_beams", "batch_size"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise LowresError(f"`{name}` cannot be {value!r}", fix="give a whole number above 0")
        if self.max_seconds is not None and not 0.1 <= self.max_seconds < 1e9:
            raise LowresError(f"a piece cannot last {self.max_seconds:g} s", fix="give 0.1 or more")
        for name in ("input", "transcriber"):
            if not isinstance(value := getattr(self, name), str | None):
                raise LowresError(f"`{name}` cannot be a `{type(value).__name__}`", fix="give one string")
        if self.input is not None and self.transcriber is not None:
            raise LowresError("with `input`, nothing is left for `transcriber` to do", fix="leave one of them out")

    def require_suitable(self, record: ModelRecord) -> None:
        if (self.input, self.transcriber) != (None, None) and record.model.architecture != "ltu-as":
            raise LowresError("`input` and `transcriber` are only for LTU-AS", fix="leave them out")

    def transcriber_of(self, question: Question, record: ModelRecord) -> str | None:
        """Return the name of the Whisper whose transcript is this question's input, if it needs one."""
        if (question.input, self.input) != (None, None):
            return None
        return self.transcriber or (record.model.encoder if record.needs_transcript else None)


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


class Transcript(NamedTuple):
    text: str
    segments: list[Segment]
    complete: bool  # False if the token limit cut it
    score: float | None = None  # of a user's task, if that is what `text` spells


class Sound(NamedTuple):
    samples: np.ndarray
    sample_rate: int


def asking(prompt: str | None) -> Row:
    """Return the row that has one clip, and then this prompt."""
    return Row((), (Exchange(around_clip(prompt or ""), ""),))


def is_list(audio: object) -> bool:
    return isinstance(audio, Iterable) and not isinstance(audio, str | np.ndarray | Mapping)


def question_of(audio: Audio, prompt: str | None) -> Question:
    if isinstance(audio, str | PathLike):
        if Path(audio).is_dir():
            raise LowresError("this is a folder", where=shown(Path(audio)), fix="give a list of its files")
        return Question((whole(Path(audio)),), asking(prompt), shown(Path(audio)))
    if not isinstance(audio, np.ndarray):
        raise LowresError(f"a `{type(audio).__name__}` is not audio", fix="give a path, or a NumPy array of samples")
    if audio.ndim != 1 or audio.dtype.kind != "f" or not len(audio):
        raise LowresError(f"these samples are {audio.shape} of {audio.dtype}", fix="give mono floats at 16 kHz")
    if not are_usable(audio):
        raise LowresError("these samples are not finite, or far beyond full scale", fix="give floats from -1 to 1")
    return Question((audio.astype(np.float32),), asking(prompt), None)


def no_prompt_error(fix: str) -> LowresError:
    return LowresError("the stage has no `data.prompt` to use", fix=fix)
