"""Describe an example of the index as the model sees it, for `lowres data show`."""

import json
import unicodedata
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

from lowres.data.audio import SAMPLE_RATE
from lowres.data.examples import clips_of
from lowres.data.index import Example, Index
from lowres.files.locations import shown
from lowres.models.chat import AUDIO

# Characters that would break a line, or act on the terminal.
_ESCAPED_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")


def first_examples(index: Index, count: int) -> list[Example]:
    """Return the first few examples of each file."""
    starts = accumulate(index.lengths, initial=0)
    return index.take(
        [start + at for length, start in zip(index.lengths, starts, strict=False) for at in range(min(count, length))]
    )


def as_seen(example: Example, spell: Callable[[list[int]], str] | None) -> dict[str, Any]:
    """`spell` turns token ids into text. A user's task has none, and its example has the task's own fields."""
    clips = [
        {"path": it.path, "start": it.start / SAMPLE_RATE, "seconds": it.samples / SAMPLE_RATE, "channel": it.channel}
        for it in clips_of(example)
    ]
    seen = {"file": example["file"], "row": example["row"], "clips": clips}
    return seen | ({"parts": list(_parts(example, spell))} if spell else {"fields": json.loads(example["own"])})


def _parts(example: Example, spell: Callable[[list[int]], str]) -> Iterator[dict[str, Any]]:
    """Yield the clips and the runs of tokens, in the model's order."""
    clips, so_far = 0, list[int]()
    for at, piece in enumerate(example["pieces"]):
        for is_clip, run in groupby(piece, AUDIO.__eq__):
            ids = list(run)
            if is_clip:
                trained = {"trained": True} if at % 2 else {}
                yield from ({"clip": clips + number} | trained for number in range(len(ids)))
                clips += len(ids)
                continue
            # Some tokenizers drop the space at the start of a text, so each run is spelt after those before it.
            before, text = spell(so_far), spell(so_far := so_far + ids)
            own = text[len(commonprefix([before, text])) :]  # noqa: RUF071
            yield {"text": own, "ids": ids, "trained": bool(at % 2 and example["targets"])}


def as_text(seen: dict[str, Any]) -> str:
    parts = seen.get("parts", [])
    unplaced = [] if any("clip" in part for part in parts) else [{"clip": at} for at in range(len(seen["clips"]))]
    lines = [_audio(it, seen) if "clip" in it else _tokens(it) for it in [*unplaced, *parts]]
    lines += [(name, json.dumps(value, ensure_ascii=False)) for name, value in seen.get("fields", {}).items()]
    body = "".join(_escaped(f"  {label:<7} {text}") + "\n" for label, text in lines)
    return f"{_escaped(shown(Path(seen['file'])))}:{seen['row']}\n{body}"


def _audio(part: dict[str, Any], seen: dict[str, Any]) -> tuple[str, str]:
    clip = _clip(seen["clips"][part["clip"]])
    return ("trained", f"the codes of {clip}") if part.get("trained") else ("audio", clip)


def _tokens(part: dict[str, Any]) -> tuple[str, str]:
    return "trained" if part["trained"] else "given", part["text"].replace("\\", "\\\\")


def _clip(clip: dict[str, Any]) -> str:
    span = f"{clip['seconds']:.2f} s from {clip['start']:.2f} s"
    return f"{shown(Path(clip['path']))}, {span}" + ("" if clip["channel"] is None else f", channel {clip['channel']}")


def _escaped(text: str) -> str:
    return "".join(ascii(it)[1:-1] if unicodedata.category(it) in _ESCAPED_CATEGORIES else it for it in text)
