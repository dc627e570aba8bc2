"""Check what a model that makes audio is asked to say, and by whom. Imports no torch."""

from collections.abc import Callable, Sequence
from typing import Any

from lowres.errors import LowresError, suggest
from lowres.run.folder import ModelRecord


def chosen_speaker(record: ModelRecord, speaker: str | None, note: Callable[[str], None]) -> str:
    """Return one of the speakers that the model was trained with, or "" for none."""
    known = record.speakers or [""]
    if speaker is None:
        if len(known) > 1:
            chosen = f"`{known[0]}`" if known[0] else "left unnamed"
            note(f"the speaker is {chosen}, as in the most training rows; --speaker or `speaker=` chooses another")
        return known[0]
    if (name := str(speaker).strip()) in known:
        return name
    if not any(known):
        raise LowresError("this model was trained without speakers", fix="leave out the speaker")
    problem = f"this model has no speaker `{name}`" if name else "every training row had a speaker, so one is needed"
    raise LowresError(problem, fix=suggest(name, list(filter(None, known))))


def require_texts(texts: Sequence[Any]) -> None:
    for number, text in enumerate(texts):
        if not (isinstance(text, str) and text.strip()):
            raise LowresError(f"{text!r} is nothing to say", where=f"text {number}", fix="give some words")
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise LowresError("it has bytes that are not UTF-8", where=f"text {number}", fix="give it in UTF-8")
