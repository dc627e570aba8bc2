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
from lowres.engines.streaming import STREAMABLE
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.models.batches import AudioTextBatch, Clips, TokenRow, concat_frames, make_batch
from lowres.models.chat import AUDIO, ChatFormat, Pieces, text_format
from lowres.models.chat_template import LlmTokenizer
from lowres.models.checkpointing import checkpoint_layers, checkpoint_part, transformer_layers
from lowres.models.compiling import compile_layers
from lowres.models.composed import ComposedModel
from lowres.models.encoders.base import NEVER_TRAINED
from lowres.models.families.registry import find_family
from lowres.models.lora import add_lora, leave_casting_to_autocast, set_trainable, usual_targets, with_targets
from lowres.models.new_tokens import NewTokens
from lowres.models.streamed_loading import load_for_streaming
from lowres.models.token_rows import add_token_rows
from lowres.models.untrained_rows import EndOfTurn
from lowres.run.folder import TrainedEncoder


class ModelBuilder:
    uses_generation_prompt = True  # false for weights that were trained without it

    def __init__(self, spec: ModelSpec, lora: LoraSpec | None, trained_encoder: TrainedEncoder | None = None) -> None:
        self.spec = spec
        self.family = family = find_family(spec)
        self.encoder, self.llm, self.window = family.encoder, family.llm, family.window
        self.lora = with_targets(lora, usual_targets(self.llm.config.model_type)) if lora else None
        self.trained_encoder = trained_encoder or (TrainedEncoder() if "encoder" in family.random_parts else None)
        if trained_encoder and trained_encoder.lora:
            self.trained_encoder = TrainedEncoder(lora=with_targets(trained_encoder.lora, self.encoder.lora_targets))

    @cached_property
    def tokenizer(self) -> LlmTokenizer:
        tokenizer = LlmTokenizer(self.llm.source, self.spec.new_tokens, self.llm.rows, self.family.tokenizer_class)
        self.llm.require_room_for(tokenizer.rows)
        return tokenizer

    @property
    def new_tokens(self) -> NewTokens:
        return self.tokenizer.new if self.spec.new_tokens else NewTokens()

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
        dtype, engine = TORCH_DTYPES[settings.dtype], engine_spec(settings)
        whole_llm = "llm" in train and settings.tuning == "full"
        whole_encoder &= "encoder" in train
        # Trainable weights are kept in fp32: by the model, or under ZeRO by the optimizer.
        trained_dtype = dtype if engine.casts_model else torch.float32
        llm_dtype, weights = trained_dtype if whole_llm else dtype, device.type != "meta"
        # New weights are drawn on the CPU, each part from its own seed, so that they are the same on any hardware.
        with nullcontext() if weights else device:
            torch.manual_seed(seed)
            frozen = self.build_frozen(dtype, device) if self.can_cache and not settings.encoder_cache else None
            if weights and settings.layer_streaming and not whole_llm:
                llm = load_for_streaming(self.llm, settings, device)
            elif weights:
                llm = self.llm.load(llm_dtype, settings.quantization, None if engine.shards_weights else device)
            else:
                llm = self.llm.meta_model(llm_dtype)
            torch.manual_seed(seed)
            projector = self.family.projector(llm.get_input_embeddings().embedding_dim, weights=weights)
            torch.manual_seed(seed + 1)
            set_trainable(llm, add_lora(llm, self.lora), learns="llm" in train, whole=whole_llm)
            self.family.complete_llm(llm, weights=weights)
            encoder = None
            if trained := self.trained_encoder:
                encoder = self.build_trained_encoder(torch.float32 if whole_encoder else dtype, seed, weights=weights)
                torch.manual_seed(seed + 3)
                adapters = add_lora(encoder, trained.lora, "encoder")
                set_trainable(encoder, adapters, learns="encoder" in train, whole=whole_encoder, skip=NEVER_TRAINED)
                checkpoint_part(encoder, settings.gradient_checkpointing * ("encoder" in train))
        projector.requires_grad_("projector" in train)
        self.llm.apply_speedups(llm, packing=settings.packing)
        if self.spec.new_tokens:
            add_token_rows(llm, llm.get_output_embeddings(), self.new_tokens, learns=bool(train))
            llm.config.get_text_config().vocab_size = self.tokenizer.rows  # beam search reads it
        checkpoint_layers(llm, settings.gradient_checkpointing, selective=settings.selective_checkpointing)
        if settings.compile and weights:
            compile_layers(llm)
        model = ComposedModel(frozen, encoder, projector, llm, pools=self.family.pools, sharded=engine.shards_weights)
        for layer in transformer_layers(model):
            setattr(layer, STREAMABLE, True)
        if not engine.casts_model:
            leave_casting_to_autocast(model)
        return model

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
