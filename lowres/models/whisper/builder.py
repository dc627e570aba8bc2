"""Build the Whisper that a stage describes, and its inputs."""

import copy
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperDecoder, WhisperEncoder

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelPart, ModelSpec
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.base import LOADED_WHOLE
from lowres.engines.registry import engine_spec
from lowres.engines.streaming import STREAMABLE
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.errors import LowresError
from lowres.models.checkpointing import checkpoint_part, transformer_layers
from lowres.models.encoders.base import NEVER_TRAINED
from lowres.models.encoders.whisper import Whisper
from lowres.models.lora import add_lora, leave_casting_to_autocast, set_trainable, with_targets
from lowres.models.new_tokens import NewTokens
from lowres.models.pretrained import Pretrained, source_of
from lowres.models.quantizable import QuantizablePart, mark_unquantized
from lowres.models.streamed_loading import load_for_streaming
from lowres.models.token_rows import add_token_rows
from lowres.models.untrained_rows import EndOfTurn
from lowres.models.whisper.module import WhisperBatch, WhisperModule
from lowres.models.whisper.source import WhisperSource
from lowres.run.folder import TrainedEncoder


def is_whisper(spec: ModelSpec) -> bool:
    return bool(spec.pretrained) and source_of(spec, "pretrained").config().model_type == "whisper"


class WindowEncoder(Whisper):
    """The encoder as the decoder hears it: every clip gives the frames of the whole window, padding included."""

    def frames(self, samples: int) -> int:
        return self.config.max_source_positions


class _Part(QuantizablePart):
    def __init__(self, source: Pretrained, config: Any, name: str, model_class: Any) -> None:
        # Only this part's keys are mapped, so the other is never read from disk.
        super().__init__(source, copy.deepcopy(config), model_class, {rf"^(model\.)?{name}\.": ""})
        self.prefix = f"{name}."

    def _construct(self, dtype: torch.dtype) -> Any:
        return self._model_class(self.config).to(dtype)


class WhisperBuilder:
    def __init__(self, spec: ModelSpec, lora: LoraSpec | None, trained_encoder: TrainedEncoder | None = None) -> None:
        self.spec, self.source = spec, source_of(spec, "pretrained")
        self.encoder = WindowEncoder(self.source, self.source.config(), spec)
        self.config = config = self.encoder.config  # with dropout off
        if not config.tie_word_embeddings:
            problem = f"the output layer of {self.source.name} is not tied to its embeddings, as Whisper's is"
            raise LowresError(problem, key=self.source.key, fix="use a model with `tie_word_embeddings: true`")
        self.files = WhisperSource(self.source, config, spec.new_tokens)
        self.lora = with_targets(lora, self.encoder.lora_targets) if lora else None
        self.trained_encoder = trained_encoder
        if trained_encoder and trained_encoder.lora:
            self.trained_encoder = TrainedEncoder(lora=with_targets(trained_encoder.lora, self.encoder.lora_targets))

    @property
    def new_tokens(self) -> NewTokens:
        return self.files.new_tokens

    @property
    def end_of_turn(self) -> EndOfTurn:
        files, matrix = self.files, "decoder.embed_tokens.weight"
        return EndOfTurn(self.source, files.tokenizer, files.vocabulary.end, matrix, self.config.vocab_size)

    def stored_name(self, stock: str) -> str:
        """Convert the name of a tensor of transformers' Whisper to its name in a run."""
        return stock.removeprefix("model.")

    def build(
        self,
        settings: Settings,
        train: Collection[ModelPart],
        seed: int,
        device: torch.device,
        *,
        whole_encoder: bool = False,
        generates: bool = True,
    ) -> WhisperModule:
        """Build the model. On the meta device no weights are read, and nothing is quantized.

        The encoder is left out if its frames are cached, unless the model `generates`: decoding runs the encoder.
        """
        engine, encoder = engine_spec(settings), None
        with nullcontext() if device.type != "meta" else device:
            if generates or not settings.encoder_cache:
                encoder = self._build_encoder(settings, seed, device, learns="encoder" in train, whole=whole_encoder)
            whole = "decoder" in train and settings.tuning == "full"
            decoder = self._load(_Part(self.source, self.config, "decoder", WhisperDecoder), settings, device, whole)
            # New weights are drawn on the CPU, each part from its own seed, so that they are the same on any hardware.
            torch.manual_seed(seed + 1)
            set_trainable(decoder, add_lora(decoder, self.lora, "decoder"), learns="decoder" in train, whole=whole)
        checkpoint_part(decoder, settings.gradient_checkpointing)
        model = WhisperModule(
            encoder, decoder, self.config, TORCH_DTYPES[settings.dtype], sharded=engine.shards_weights
        )
        if self.spec.new_tokens:
            add_token_rows(decoder, model.head, self.new_tokens, learns=bool(train))
        setattr(model, LOADED_WHOLE, engine.shards_weights)
        for layer in transformer_layers(model):
            setattr(layer, STREAMABLE, True)
        if not engine.casts_model:
            leave_casting_to_autocast(model)
        return model

    def _build_encoder(self, settings: Settings, seed: int, device: torch.device, *, learns: bool, whole: bool) -> Any:
        lora, whole = self.trained_encoder.lora if self.trained_encoder else None, whole and learns
        # Without adapters it stays exact, so that it gives the frames that the cache holds.
        settings = settings if lora else settings.reset("quantization")
        encoder = self._load(_Part(self.source, self.config, "encoder", WhisperEncoder), settings, device, whole)
        if lora is None:
            mark_unquantized(encoder)
        torch.manual_seed(seed + 3)
        set_trainable(encoder, add_lora(encoder, lora, "encoder"), learns=learns, whole=whole, skip=NEVER_TRAINED)
        if learns:
            checkpoint_part(encoder, settings.gradient_checkpointing, selective=settings.selective_checkpointing)
        return encoder

    def _load(self, part: _Part, settings: Settings, device: torch.device, trained_whole: bool) -> Any:
        engine = engine_spec(settings)
        dtype = torch.float32 if trained_whole else TORCH_DTYPES[settings.dtype]
        if device.type == "meta":
            return part.meta_model(dtype)
        if settings.layer_streaming and not trained_whole:
            return load_for_streaming(part, settings, device)
        # ZeRO casts and places the weights itself. Whisper's initialisation fails on sharded ones.
        placed_later = engine.shards_weights or (engine.casts_model and trained_whole)
        with loading_whole():
            return part.load(dtype, settings.quantization, None if placed_later else device)

    def build_frozen(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """Build the frozen encoder, whose outputs can be cached."""
        with loading_whole(), nullcontext() if device.type != "meta" else device:
            return self.encoder.build(dtype, weights=device.type != "meta").requires_grad_(False).eval()

    def spared_weights(self) -> int:
        """Count the weights of the layers that are not held as codes, if the files are in NF4."""
        decoder = _Part(self.source, self.config, "decoder", WhisperDecoder).spared_weights()
        if self.trained_encoder and self.trained_encoder.lora:
            return decoder + _Part(self.source, self.config, "encoder", WhisperEncoder).spared_weights()
        return decoder

    def mels(self, wave: np.ndarray) -> Tensor:
        """Return the features of a recording of any length. A short one is padded to the window."""
        return self.encoder.mels(wave, max(len(wave), self.encoder.max_samples))

    def dummy_batch(self, rows: Sequence[Sequence[list[int]]], settings: Settings) -> WhisperBatch:
        if not settings.encoder_cache:
            return WhisperBatch.of(self.encoder.dummy_features(len(rows), 1), rows, encoded=False)
        shape = len(rows), self.config.max_source_positions, self.encoder.width
        return WhisperBatch.of(torch.zeros(shape, dtype=TORCH_DTYPES[settings.dtype]), rows, encoded=True)

    def fill_kv_cache(self, model: nn.Module, batch: WhisperBatch) -> object:
        """Run one pass that takes as much memory as generating the batch's rows would. It is only traced."""
        assert isinstance(model, WhisperModule)
        if batch.encoded and model.encoder:
            batch = batch._replace(audio=self.encoder.dummy_features(len(batch.audio), 1), encoded=False)
        output = model.decode(batch, use_cache=True)
        return output, model.head(output.last_hidden_state[:, -1:]).float()

    def largest_answer_pass(self, model: nn.Module, samples: int, tokens: int, settings: Settings) -> object:
        labels = [0] * min(tokens, self.config.max_target_positions)
        return self.fill_kv_cache(model, self.dummy_batch([([0], labels)], settings))
