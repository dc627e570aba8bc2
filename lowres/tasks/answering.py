"""Answers from a composed model, trained or not."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from lowres.config.locations import shown
from lowres.config.run_folder import RunFolder
from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.engines.precision import autocast
from lowres.errors import LowresError
from lowres.models.blueprint import Blueprint
from lowres.models.tensor_names import by_stored_name, require_match


@dataclass(frozen=True)
class Answer:
    text: str
    complete: bool  # False if the token limit cut it


class Answerer:
    def __init__(self, blueprint: Blueprint, settings: Settings, run: RunFolder | None) -> None:
        """With no `run`, the projector is as yet untrained."""
        self._blueprint = blueprint
        self._settings = settings
        self._device = torch.device("cuda", 0) if settings.device == "cuda" else torch.device("cpu")
        self._model = blueprint.build(settings, train=(), seed=0, device=self._device).to(self._device).eval()
        if run:
            parameters = by_stored_name(self._model)
            require_match(run.read_shapes(), self._model, shown(run.weights))
            with safe_open(run.weights, framework="pt") as file, torch.no_grad():
                for name in file.keys():  # noqa: SIM118
                    parameters[name].copy_(file.get_tensor(name))

    def answer(self, clip: Path, prompt: str, max_new_tokens: int) -> Answer:
        blueprint, chat = self._blueprint, self._blueprint.chat
        heard = blueprint.heard([read_clip(whole(clip))])
        batch = blueprint.batch(heard, len(chat.before_audio), [([0], [chat.question(prompt)])], self._settings)
        if positions := blueprint.llm.max_positions:
            max_new_tokens = min(max_new_tokens, positions - batch.input_ids.shape[1])
        if max_new_tokens <= 0:
            raise LowresError(
                f"the clip and the prompt fill all {positions} positions of the LLM",
                where=shown(clip),
                fix="shorten them",
            )
        with autocast(self._device, self._settings.dtype):
            ids = self._model.continue_row(batch.to(self._device), chat.stop_ids, max_new_tokens)
        return Answer(chat.decode(ids), complete=ids[-1] in chat.stop_ids)


def require_audible(clip: Path, blueprint: Blueprint) -> None:
    samples, limit = whole(clip).samples, blueprint.encoder.max_samples
    if limit and samples > limit:
        raise LowresError(
            f"the clip lasts {samples / SAMPLE_RATE:.2f} s, and this encoder hears at most {limit / SAMPLE_RATE:g} s",
            where=shown(clip),
            fix="split it into shorter clips",
        )
