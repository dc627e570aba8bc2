"""How to build the composed model that a stage describes, and batches for it."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec, Part
from lowres.engines.base import LOADED_WHOLE
from lowres.engines.deepspeed_internals import loading_whole
from lowres.engines.precision import TORCH_DTYPES
from lowres.models.batches import AudioTextBatch, Clips, Row, end_to_end, lay_out
from lowres.models.chat import ChatFormat, Pieces
from lowres.models.chat_template import read_chat_spec
from lowres.models.checkpointing import checkpoint_layers
from lowres.models.composed import ComposedModel
from lowres.models.encoders.registry import find_encoder
from lowres.models.llm import LanguageModel
from lowres.models.lora import add_lora, with_targets
from lowres.models.projectors.registry import PROJECTORS


class Blueprint:
    def __init__(self, spec: ModelSpec, lora: LoraSpec | None) -> None:
        self.spec = spec
        self.encoder = find_encoder(spec)
        self.llm = LanguageModel(spec.llm)
        self.lora = with_targets(lora, self.llm.config.model_type) if lora else None
        self.window = PROJECTORS[spec.projector.type].tokens_per_window * spec.projector.stack

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(read_chat_spec(self.llm.source, self.spec.system_prompt))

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
            encoder = None if settings.encoder_cache else self.build_encoder(dtype, device)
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
        self.llm.make_lean(llm, packing=settings.packing)
        checkpoint_layers(llm, settings.gradient_checkpointing, selective=settings.selective_checkpointing)
        return ComposedModel(encoder, projector, llm)

    def build_encoder(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        weights = device.type != "meta"
        # Encoders are small, and Whisper's initialisation fails on sharded weights.
        with nullcontext() if weights else device, loading_whole():
            encoder = self.encoder.build(dtype, weights=weights)
        setattr(encoder, LOADED_WHOLE, True)
        return encoder.requires_grad_(False).eval()

    def heard(self, waves: Sequence[np.ndarray]) -> Clips:
        samples = [len(wave) for wave in waves]
        return Clips(self.encoder.features(waves), samples, [self.encoder.frames(count) for count in samples])

    def encoded(self, frames: Sequence[Tensor]) -> Clips:
        return Clips(end_to_end(frames, self.window), [], [len(clip) for clip in frames])

    def blank_clips(self, count: int, samples: int, settings: Settings) -> Clips:
        frames = self.encoder.frames(samples)
        if not settings.encoder_cache:
            return Clips(self.encoder.blank_features(count, samples), [samples] * count, [frames] * count)
        length = count * (frames + -frames % self.window)
        return Clips(torch.zeros(length, self.encoder.width, dtype=TORCH_DTYPES[settings.dtype]), [], [frames] * count)

    def batch(
        self, clips: Clips, opening: int, rows: Sequence[tuple[Sequence[int], Pieces]], settings: Settings
    ) -> AudioTextBatch:
        """Each row comes with the numbers of its clips."""
        stack = self.spec.projector.stack
        starts = [0, *accumulate((frames + -frames % self.window) // stack for frames in clips.frames)]
        tokens = [range(at, at + math.ceil(frames / stack)) for at, frames in zip(starts, clips.frames, strict=False)]
        return lay_out(clips, opening, [Row([tokens[clip] for clip in own], pieces) for own, pieces in rows], settings)
