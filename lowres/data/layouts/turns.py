"""Make a row from the turns of a conversation, and put its clips where the audio marks are."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lowres.data.fields import KEEP_EMPTY_HINT, Fields
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment

# Marks that hold their clip's path, in the first group.
_MARKS_WITH_PATH = (
    r"<audio>(?!\./<)([^<>\n]+)</audio>",  # Qwen-Audio, ms-swift
    r"<\|startofspeech\|>!?([^!<>\n][^<>\n]*)<\|endofspeech\|>",  # Fun-ASR
)
_NUMBERED_MARK = r"<\|audio_(\d{1,4})\|>"  # Phi-4
_MARKS = (
    r"\(<audio>\./</audio>\)",  # MiniCPM-o
    r"<audio>(?:\./)?</audio>",
    r"<(?:audio|speech|sound)>",
    r"<\|(?:audio|audioplaceholder)\|>",  # Ultravox, Granite; NeMo
    r"(?:<\|audio_bos\|>)?<\|AUDIO\|>(?:<\|audio_eos\|>)?",  # Qwen2-Audio, Qwen2.5-Omni
    r"(?:<\|audio_start\|>)?<\|audio_pad\|>(?:<\|audio_end\|>)?",  # Qwen3
    r"<\|startofspeech\|>!{0,2}<\|endofspeech\|>",
    r"(?:<start_of_audio>)?<audio_soft_token>(?:<end_of_audio>)?",  # Gemma 3n
    r"(?:<Speech>)?<SpeechHere>(?:</Speech>)?",  # SALMONN
)
_MARK = re.compile("|".join([*_MARKS_WITH_PATH, _NUMBERED_MARK, *_MARKS]))
_LIKE_A_MARK = re.compile(r"<[|/]*\w{0,20}(?:audio|speech|sound|wav)\w{0,20}\|?>", re.IGNORECASE)
# Outside conversations these are also labels, so they are marks only at the start or on a line of their own.
_ALSO_LABELS = ("<speech>", "<sound>")
_OTHER_MEDIA = ("images", "image", "videos", "video", "tools")
REFUSED_KEYS = (*_OTHER_MEDIA, "kto_tag")  # see `require_supported`


class Mark(NamedTuple):
    """A place for one of the clips that the record lists."""

    text: str = "<audio>"
    number: int | None = None  # of that clip, from 1


Content = list[str | Mark | Segment]


class Turn(NamedTuple):
    role: str
    content: Content
    trained: bool = True


def content_of(text: str, *, in_conversation: bool = False) -> Content:
    """Split a user's text at its audio marks."""
    content: Content = []
    end = 0
    for found in _MARK.finditer(text):
        if found[0] in _ALSO_LABELS and not (in_conversation or not found.start() or found[0] in text.splitlines()):
            continue
        *paths, number = found.groups()
        path = next(filter(None, paths), None)
        mark = Segment(AudioSource(path.strip())) if path else Mark(found[0], int(number) if number else None)
        content += text[end : found.start()], mark
        end = found.end()
    return [*content, text[end:]]


def has_path(text: object) -> bool:
    return isinstance(text, str) and any(isinstance(item, Segment) for item in content_of(text))


def around_clip(prompt: str) -> tuple[str, str]:
    """Return a prompt's text before and after its one clip. The clip comes first, unless a mark places it."""
    match content_of(prompt):
        case [str(before), Mark(), str(after)]:
            return before, after
    return "", prompt


def stray_mark(*texts: str) -> str | None:
    """Return the first thing in these parts of a prompt that looks like an audio mark."""
    return next((found[0] for text in texts if (found := _LIKE_A_MARK.search(text))), None)


def with_clips(contents: Sequence[Content], clips: Sequence[Segment]) -> list[Content]:
    """Put the clips at the marks in these turns, or at the start if there are none."""
    marks = [item for content in contents for item in content if isinstance(item, Mark)]
    if not marks:
        named = [item for content in contents for item in content if isinstance(item, Segment)]
        if named and clips and named != clips:
            raise BadRowError("it names clips in its turns, and other clips beside them")
        return [[*([] if named else clips), *contents[0]], *contents[1:]]
    if len(marks) != len(clips):  # a prompt may also have a word such as `<sound>`, which is text
        first = [mark for mark in marks if mark.text == min(it.text for it in marks)]
        if len(first) != len(clips):
            raise BadRowError(f"it has {len(marks)} of {marks[0].text}, and {len(clips)} in `audios`")
        marks = first
    numbers = [mark.number or at for at, mark in enumerate(marks, start=1)]
    if sorted(numbers) != list(range(1, len(clips) + 1)):
        raise BadRowError("its audio marks must number its clips from 1, each once")
    order = (clips[number - 1] for number in numbers)
    return [
        [(next(order) if item in marks else item.text) if isinstance(item, Mark) else item for item in content]
        for content in contents
    ]


def conversation(turns: list[Turn], clips: Sequence[Segment], system: str | None, prompt: str, reading: Reading) -> Row:
    """Make a row. `clips` are those that the record lists, and `prompt` is for a user's turn that has only a clip."""
    if turns and turns[0].role == "system":
        system, turns = _text_only(turns[0]), turns[1:]
    if reading.unanswered and turns and turns[-1].role == "user":
        turns = [*turns, Turn("assistant", [])]
    _require_alternating([turn.role for turn in turns])
    answers, questions = turns[1::2], with_clips([turn.content for turn in turns[::2]], clips)
    trained = [turn.trained or reading.unanswered for turn in answers]
    if not any(trained):
        raise BadRowError("all its answers are marked as not to be trained on")
    # What follows the last trained answer cannot change the loss.
    count = len(trained) - trained[::-1].index(True)
    exchanges = [Exchange(_texts(questions[at]), _text_only(answers[at])) for at in range(count)]
    if not (
        reading.keeps_empty or all(it.response.strip() for it, used in zip(exchanges, trained, strict=False) if used)
    ):
        raise BadRowError(f"an assistant's turn is empty{KEEP_EMPTY_HINT}")
    return Row(
        tuple(item for content in questions[:count] for item in content if isinstance(item, Segment)),
        tuple(it._replace(asked=around_clip(prompt)) if it.asked == ("", "") else it for it in exchanges),
        system,
        untrained=tuple(at for at in range(count) if not trained[at]),
        stray_mark=stray_mark(*(text for it in exchanges for text in it.asked)),
    )


def require_supported(fields: Fields) -> None:
    for kind in _OTHER_MEDIA:
        if fields.get(kind) not in (None, "", [], "[]"):
            raise BadRowError(f"conversations with `{kind}` are not supported")
    if str(fields.get("kto_tag")).lower() in ("false", "0"):
        raise BadRowError("`kto_tag` marks its answer as one to avoid")


def _require_alternating(roles: list[str]) -> None:
    if unknown := set(roles) - {"user", "assistant"}:
        raise BadRowError(f"a `{min(unknown)}` turn there is not supported")
    if roles[-1:] != ["assistant"] or roles != ["user", "assistant"] * (len(roles) // 2):
        raise BadRowError(
            f"turns must go user, assistant, and end with an answer; this row has {', '.join(roles) or 'none'}"
        )


def _texts(content: Content) -> tuple[str, ...]:
    """Return the text before, between and after the clips."""
    texts = [""]
    for item in content:
        if isinstance(item, str):
            texts[-1] += item
        else:
            texts.append("")
    return tuple(texts)


def _text_only(turn: Turn) -> str:
    texts = _texts(turn.content)
    if len(texts) > 1:
        raise BadRowError(f"audio in the {turn.role}'s turn is not supported")
    return texts[0]
