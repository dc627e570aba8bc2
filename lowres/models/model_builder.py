"""Build the model that a stage describes, and batches for it."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelPart, ModelSpec
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.base import LOADED_WHOLE
from lowres.engines.registry import engine_spec
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.models.batches import AudioTextBatch, Clips, TokenRow, concat_frames, make_batch
from lowres.models.chat import AUDIO, ChatFormat, Pieces, text_format
from lowres.models.checkpointing import checkpoint_part
from lowres.models.composed import ComposedModel
from lowres.models.encoders.base import NEVER_TRAINED
from lowres.models.families.registry import find_family
from lowres.models.llm_builder import LlmBuilder
from lowres.models.lora import add_lora, set_trainable, with_targets
from lowres.models.untrained_rows import EndOfTurn
from lowres.run.folder import TrainedEncoder


class ModelBuilder(LlmBuilder):
    uses_generation_prompt = True  # false for weights that were trained without it

    def __init__(self, spec: ModelSpec, lora: LoraSpec | None, trained_encoder: TrainedEncoder | None = None) -> None:
        self.family = family = find_family(spec)
        super().__init__(spec, family.llm, lora, family.tokenizer_class)
        self.encoder, self.window = family.encoder, family.window
        self.trained_encoder = trained_encoder or (TrainedEncoder() if "encoder" in family.random_parts else None)
        if trained_encoder and trained_encoder.lora:
            self.trained_encoder = TrainedEncoder(lora=with_targets(trained_encoder.lora, self.encoder.lora_targets))

    @cached_property
    def chat(self) -> ChatFormat:
        spec = self.family.chat_spec(self.tokenizer)
        return text_format(spec if self.uses_generation_prompt else spec.without_generation_prompt())

    @cached_property
    def end_of_turn(self) -> EndOfTurn:
        matrix = f"llm.{self.llm.output_matrix()}"
        return EndOfTurn(self.llm.source, self.tokenizer.stock, self.chat.end_id, matrix, self.llm.rows)

    def stored_name(self, stock: str) -> str:
        return self.family.stored_name(stock)

    @property
    def can_cache(self) -> bool:
        return self.trained_encoder is None or self.family.pools

    def audio_tokens(self, samples: int) -> int:
        return math.ceil(self.encoder.frames(samples) / self.family.stack)

    def build(
        self,
        settings: Settings,
        train: Collection[ModelPart],
        seed: int,
        device: torch.device,
        *,
        whole_encoder: bool = False,
    ) -> ComposedModel:
        """Build the model. On the meta device no weights are read, and the LLM is not quantized.

        If the encoder is trained, `whole_encoder` trains all of its weights, not only its adapters.
        """
        dtype, weights = TORCH_DTYPES[settings.dtype], device.type != "meta"
        whole_encoder &= "encoder" in train
        # New weights are drawn on the CPU, each part from its own seed, so that they are the same on any hardware.
        with nullcontext() if weights else device:
            torch.manual_seed(seed)
            frozen = self.build_frozen(dtype, device) if self.can_cache and not settings.encoder_cache else None
            llm = self._load_llm(settings, seed, device, learns="llm" in train)
            self.family.complete_llm(llm, weights=weights)
            torch.manual_seed(seed)
            projector = self.family.projector(llm.get_input_embeddings().embedding_dim, weights=weights)
            encoder = None
            if trained := self.trained_encoder:
                encoder = self.build_trained_encoder(torch.float32 if whole_encoder else dtype, seed, weights=weights)
                torch.manual_seed(seed + 3)
                adapters = add_lora(encoder, trained.lora, "encoder")
                set_trainable(encoder, adapters, learns="encoder" in train, whole=whole_encoder, skip=NEVER_TRAINED)
                checkpoint_part(encoder, settings.gradient_checkpointing * ("encoder" in train))
        projector.requires_grad_("projector" in train)
        self._prepare_llm(llm, settings, device, rows_learn=bool(train))
        sharded = engine_spec(settings).shards_weights
        model = ComposedModel(frozen, encoder, projector, llm, pools=self.family.pools, sharded=sharded)
        return self._for_engine(model, settings)

    def build_frozen(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """Build the frozen encoder, whose outputs can be cached."""
        weights = device.type != "meta"
        with nullcontext() if weights else device:
            return self._load_encoder(dtype, weights=weights).requires_grad_(False).eval()

    def build_trained_encoder(self, dtype: torch.dtype, seed: int, *, weights: bool) -> nn.Module:
        torch.manual_seed(seed + 2)
        return self.family.pooler().to(dtype) if self.family.pools else self._load_encoder(dtype, weights=weights)

    def _load_encoder(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        # Encoders are small, and Whisper's initialisation fails on sharded weights.
        with loading_whole():
            encoder = self.encoder.build(dtype, weights=weights)
        setattr(encoder, LOADED_WHOLE, True)
        return encoder

    def clips_from_waves(self, waves: Sequence[np.ndarray]) -> Clips:
        return Clips.of_waves(self.encoder, waves)

    def clips_from_frames(self, frames: Sequence[Tensor]) -> Clips:
        return Clips(concat_frames(frames, self.window), [], [len(clip) for clip in frames])

    def dummy_clips(self, count: int, samples: int, settings: Settings) -> Clips:
        if not settings.encoder_cache:
            return Clips.dummy(self.encoder, count, samples)
        frames = self.encoder.frames(samples)
        length = count * (frames + -frames % self.window)
        return Clips(torch.zeros(length, self.encoder.width, dtype=TORCH_DTYPES[settings.dtype]), [], [frames] * count)

    def largest_answer_pass(self, model: nn.Module, samples: int, tokens: int, settings: Settings) -> object:
        """Run the pass that takes the most memory when one clip is answered. It is only traced."""
        assert isinstance(model, ComposedModel)
        samples = min(samples, self.encoder.max_samples or samples)
        rows = [([0], [[AUDIO], [0] * min(tokens, self.llm.max_positions or tokens)])]
        return model.fill_kv_cache(self.batch(self.dummy_clips(1, samples, settings), 0, rows, settings))

    def batch(
        self, clips: Clips, opening: int, rows: Sequence[tuple[Sequence[int], Pieces]], settings: Settings
    ) -> AudioTextBatch:
        """Make a batch. Each row is a pair: the indices of its clips in `clips`, and its token ids."""
        stack = self.family.stack
        starts = [0, *accumulate((frames + -frames % self.window) // stack for frames in clips.frames)]
        tokens = [range(at, at + math.ceil(frames / stack)) for at, frames in zip(starts, clips.frames, strict=False)]
        token_rows = [TokenRow([tokens[clip] for clip in indices], pieces) for indices, pieces in rows]
        varlen = settings.packing and settings.flash_attention and self.llm.suits_varlen
        return make_batch(clips, opening, token_rows, settings, varlen=varlen)
