"""Transcribe recordings of any length with transformers' own decoding for Whisper."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationConfig

from lowres.models.encoders.whisper import MELS_PER_FRAME

# The defaults of OpenAI's own transcribe(). A window that seems to hold no speech is skipped, and one whose text is
# repetitive or unlikely is sampled again. transformers measures repetition on tokens, where OpenAI's 2.4 is 1.35.
_AS_OPENAI = {
    "condition_on_prev_tokens": True,
    "no_speech_threshold": 0.6,
    "logprob_threshold": -1.0,
    "compression_ratio_threshold": 1.35,
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
}


class Recording(NamedTuple):
    mels: Tensor  # (bins, frames): one window, or more for a longer recording
    language: str | None  # None for the generation config's
    task: str | None


class Request(NamedTuple):
    recordings: list[Recording]
    config: GenerationConfig
    max_new_tokens: int  # for each window
    prompt_ids: Tensor | None = None
    as_openai: bool = False  # decode as OpenAI's library does, which may sample


class TimedTokens(NamedTuple):
    start: float  # in seconds
    end: float
    tokens: list[int]


class Transcript(NamedTuple):
    segments: list[TimedTokens]
    complete: bool  # False if the token limit cut a window's text

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]


@torch.no_grad()
def transcribe(stock: Any, request: Request, *, lockstep: bool) -> list[Transcript]:
    """Decode each recording. With `lockstep`, all ranks run as many windows and tokens, as ZeRO-3 needs."""
    window = stock.config.max_source_positions * MELS_PER_FRAME
    stock.generation_config = request.config
    # One call takes one task. Longer recordings go alone, so that none is padded to another's length.
    groups: dict[Any, list[int]] = {}
    for at, (mels, language, task) in enumerate(request.recordings):
        groups.setdefault(at if mels.shape[-1] > window else (task, language is None), []).append(at)
    found: dict[int, Transcript] = {}
    for members in groups.values():
        recordings = [request.recordings[at] for at in members]
        found |= zip(members, _generate(stock, request, recordings, lockstep=lockstep), strict=True)
    idle = request.recordings[0].mels[None, :, :window].to(stock.dtype)
    while lockstep and _any_rank(False, idle.device):
        options = _names(request.recordings[:1]) | {"max_new_tokens": 1, "force_unique_generate_call": True}
        stock.generate(idle, copy.deepcopy(request.config), synced_gpus=True, **options)
    return [found[at] for at in range(len(found))]


def _generate(stock: Any, request: Request, recordings: Sequence[Recording], *, lockstep: bool) -> list[Transcript]:
    mels, config = torch.stack([recording.mels for recording in recordings]), request.config
    # Whisper finds its way through a longer recording by its time tokens.
    timed = getattr(config, "return_timestamps", False) or request.as_openai
    timed |= mels.shape[-1] > stock.config.max_source_positions * MELS_PER_FRAME
    header = 1 + 2 * getattr(config, "is_multilingual", False) + (not timed)
    room = stock.config.max_target_positions - header - (0 if request.prompt_ids is None else len(request.prompt_ids))
    room -= request.as_openai * stock.config.max_target_positions // 2  # for the text of the windows before
    output = stock.generate(
        mels.to(stock.dtype),
        copy.deepcopy(config),
        **_names(recordings),
        **(_AS_OPENAI if request.as_openai else {}),
        prompt_ids=request.prompt_ids,
        max_new_tokens=min(request.max_new_tokens, room),
        return_timestamps=timed,
        return_segments=True,
        force_unique_generate_call=not timed,  # a stray time token could otherwise restart the window for ever
        synced_gpus=lockstep,
        monitor_progress=(lambda _: _any_rank(True, mels.device)) if lockstep else None,
    )
    return [
        Transcript(
            [TimedTokens(float(it["start"]), float(it["end"]), it["tokens"].tolist()) for it in segments],
            complete=all(config.eos_token_id in _sequence(it["result"]) for it in segments),
        )
        for segments in output["segments"]
    ]


def _sequence(result: Any) -> list[int]:
    """A window's result holds its scores too, if a threshold has needed them."""
    return (result if isinstance(result, Tensor) else result["sequences"]).tolist()


def _names(recordings: Sequence[Recording]) -> dict[str, Any]:
    languages = [recording.language for recording in recordings]
    return {"language": languages if all(languages) else None, "task": recordings[0].task}


def _any_rank(flag: bool, device: torch.device) -> bool:
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count)
    return bool(count)
