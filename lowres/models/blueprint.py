"""How to build the composed model that a stage describes, and batches for it."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec, Part
from lowres.engines.base import LOADED_WHOLE
from lowres.engines.deepspeed_internals import loading_whole
from lowres.engines.precision import TORCH_DTYPES
from lowres.models.chat import ChatFormat, Turn
from lowres.models.composed import AudioTextBatch, ComposedModel
from lowres.models.encoders.registry import find_encoder
from lowres.models.llm import LanguageModel, checkpoint_layers
from lowres.models.lora import add_lora, with_targets
from lowres.models.projectors.registry import PROJECTORS


class Blueprint:
    def __init__(self, spec: ModelSpec, lora: LoraSpec | None) -> None:
        self.spec = spec
        self.encoder = find_encoder(spec)
        self.llm = LanguageModel(spec.llm)
        self.lora = with_targets(lora, self.llm.config.model_type) if lora else None

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.llm.source, self.spec.system_prompt)

    def audio_tokens(self, samples: int) -> int:
        return math.ceil(self.encoder.frames(samples) / self.spec.projector.stack)

    def build(self, settings: Settings, train: Collection[Part], seed: int, device: torch.device) -> ComposedModel:
        """On the meta device no weights are read, and the LLM is not quantized."""
        dtype = TORCH_DTYPES[settings.dtype]
        tunes_fully = "llm" in train and settings.tuning == "full"
        # Trainable weights are kept in fp32: by the model, or under ZeRO by the optimizer.
        llm_dtype = torch.float32 if tunes_fully and not settings.zero_stage else dtype
        weights = device.type != "meta"
        # New weights are drawn on the CPU, each part from its own seed, so that no hardware changes them.
        with nullcontext() if weights else device:
            torch.manual_seed(seed)
            # Encoders are small, and Whisper's initialisation fails on sharded weights.
            with loading_whole():
                encoder = self.encoder.build(dtype, weights=weights)
            setattr(encoder, LOADED_WHOLE, True)
            if weights:
                llm = self.llm.load(llm_dtype, settings.quantization, None if settings.zero_stage == 3 else device)
            else:
                llm = self.llm.skeleton(llm_dtype)
            torch.manual_seed(seed)
            width = llm.get_input_embeddings().embedding_dim
            projector = PROJECTORS[self.spec.projector.type](self.encoder.width, width, self.spec.projector.stack)
            torch.manual_seed(seed + 1)
            adapters = add_lora(llm, self.lora) if self.lora else []
        projector.requires_grad_("projector" in train)
        llm.requires_grad_(tunes_fully)
        for parameter in adapters:
            parameter.data = parameter.data.float()
            parameter.requires_grad_("llm" in train)
        checkpoint_layers(llm, settings.gradient_checkpointing)
        return ComposedModel(encoder, projector, llm)

    def batch(self, features: Tensor, samples: list[int], opening: list[int], turns: Sequence[Turn]) -> AudioTextBatch:
        """Each row is `opening`, its audio, then its turn."""
        rows = []
        audio: list[tuple[int, int, int]] = []
        targets: list[tuple[int, int, int]] = []
        for row, (length, turn) in enumerate(zip(samples, turns, strict=True)):
            count = self.audio_tokens(length)
            context = opening + [0] * count + turn.prompt
            audio += [(row, token, len(opening) + token) for token in range(count)]
            targets += [(row, column, token) for column, token in enumerate(turn.response, start=len(context) - 1)]
            # The last token is only predicted, never read.
            rows.append(context + turn.response[:-1])
        longest = max(map(len, rows))
        audio_rows, audio_tokens, audio_columns = _columns(audio)
        target_rows, target_columns, target_ids = _columns(targets)
        return AudioTextBatch(
            features=features,
            samples=samples,
            frames=torch.tensor([self.encoder.frames(length) for length in samples]),
            input_ids=torch.tensor([row + [0] * (longest - len(row)) for row in rows]),
            audio_rows=audio_rows,
            audio_tokens=audio_tokens,
            audio_columns=audio_columns,
            target_rows=target_rows,
            target_columns=target_columns,
            target_ids=target_ids,
        )


def _columns(triples: list[tuple[int, int, int]]) -> list[Tensor]:
    return [torch.tensor([triple[at] for triple in triples], dtype=torch.long) for at in range(3)]
