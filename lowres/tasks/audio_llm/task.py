"""The audio-LLM's implementation of the task protocol."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Dtype, Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.augmentation import Augmenter, epoch_of
from lowres.data.batching import SharedPrefix, Sizes
from lowres.data.checking import CheckedData
from lowres.data.examples import clips_of, describe
from lowres.data.features import read_features
from lowres.data.index import Example, Index
from lowres.data.speeds import with_speeds
from lowres.device.precision import TORCH_DTYPES
from lowres.errors import LowresError
from lowres.models.batches import AudioTextBatch
from lowres.models.chat import AUDIO
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.forward_check import require_stock_forward
from lowres.models.lora import by_stored_name
from lowres.models.model_builder import ModelBuilder
from lowres.run.changes import saved_record
from lowres.run.folder import ModelRecord, RunFolder, TrainedEncoder
from lowres.run.lineage import StageOutput
from lowres.scoring.metrics import HIGHER_IS_BETTER
from lowres.tasks.audio_llm.generation import AnswerGenerator
from lowres.tasks.audio_llm.inputs import has_inputs
from lowres.tasks.audio_llm.tokenization import TextRules
from lowres.tasks.encoder_cache import EncoderCache
from lowres.tasks.end_of_turn import warnings_on_end_of_turn
from lowres.tasks.protocol import MetricSum, PretrainedFiles, TaskOptions

_SIZES = ("samples", "context", "targets", "clip_count")


class AudioLlmTask:
    """Trains an audio-LLM to answer a prompt about a clip.

    An example's sizes are: the samples of its longest clip, its context tokens, its target tokens, and its clips.
    """

    def __init__(self, stage: Stage, lora: LoraSpec | None, trained_encoder: TrainedEncoder | None = None) -> None:
        self._stage, self._augmenter = stage, Augmenter(stage)
        self.builder = ModelBuilder(stage.model, lora, trained_encoder)
        for key in stage.whisper_keys:
            if key == "train":
                raise LowresError("an audio-LLM has no `decoder`", key=key, fix="its language model is `llm`")
            if key != "model.language":
                raise LowresError(f"`{key}` is only for Whisper", key=key, fix="remove it")
            if not self.builder.family.transcription:
                raise LowresError(f"`{key}` is only for Whisper and Voxtral", key=key, fix="remove it")
        if stage.data.augment.spec_augment and not self.builder.encoder.has_spectrogram:
            problem = "SpecAugment masks a spectrogram, and this encoder reads the waveform itself"
            raise LowresError(problem, key="data.augment.spec_augment", fix="remove it; speed and noise do work")
        self.options = TaskOptions(
            max_micro_batch=64,
            uniform_layers=self.builder.llm.has_uniform_layers,
            higher_is_better=HIGHER_IS_BETTER,
            unsupported=self._unsupported(),
            recorded={"lora": self.builder.lora, "encoder": self.builder.trained_encoder},
            recorded_of_data=self._recorded_of_data,
            predictor=AnswerGenerator(self, self.builder, stage),
            cache=self.cache,
            shared_prefix=self._shared_prefix,
            limits=self._limits,
            notes=self._notes,
            pretrained_files=self._pretrained_files,
            stored_in_nf4=self.builder.llm.source.key if self.builder.llm.source.nf4 else None,
            check_model=self._check_model,
            untrained_tensors=self._untrained_tensors,
        )
        self._caches: dict[Dtype, EncoderCache] = {}
        self._max_samples = round(stage.data.max_seconds * SAMPLE_RATE)
        limit = self.builder.encoder.max_samples
        if limit and self._max_samples > limit:
            raise LowresError(
                f"`data.max_seconds` is over the {limit / SAMPLE_RATE:g} s that this encoder accepts",
                key="data.max_seconds",
                fix=f"set it to {limit / SAMPLE_RATE:g} or less, or use a wav2vec2-family encoder, which has no limit",
            )

    @classmethod
    def of(cls, stage: Stage, record: ModelRecord) -> "AudioLlmTask":
        return cls(stage, record.lora, record.encoder)

    @cached_property
    def text_rules(self) -> TextRules:
        return TextRules.of(self.builder, self._stage.data)

    def read(self, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        data = self.text_rules.check(self._stage.data, split, earlier)
        return with_speeds(data, self.text_rules.at_speed) if split == "train" else data

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        stage = self._stage
        return self.builder.build(
            self._model_settings(settings), stage.train, stage.seed, device, whole_encoder=stage.encoder_lora is None
        )

    def _check_model(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        clips = self.builder.dummy_clips(1, 0, self._model_settings(settings))
        require_stock_forward(model, self.builder.llm, clips, settings, device)

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        return dict(by_stored_name(model))

    def _recorded_of_data(self, index: Index | None, parent: StageOutput | None) -> dict[str, bool]:
        if index is None or self._stage.model.architecture != "ltu-as":
            return {"needs_transcript": bool(parent and parent.record.needs_transcript)}
        return {"needs_transcript": has_inputs(index, self.text_rules.spelling())}

    def _pretrained_files(self) -> PretrainedFiles:
        llm, encoder = self.builder.llm, self.builder.encoder
        total = llm.stored_bytes() + (encoder.stored_bytes() if isinstance(encoder, PretrainedEncoder) else 0)
        return PretrainedFiles(total, llm.source.declared_dtype(), llm.spared_weights() if llm.source.nf4 else 0)

    def _untrained_tensors(self) -> dict[str, Tensor]:
        trains_whole = "encoder" in self._stage.train and self._stage.encoder_lora is None
        if trains_whole or "encoder" not in self.builder.family.random_parts:
            return {}
        encoder = self.builder.build_trained_encoder(torch.float32, self._stage.seed, weights=True)
        return {f"encoder.{name}": value.detach() for name, value in encoder.named_parameters()}

    def _unsupported(self) -> dict[str, str]:
        reasons = {}
        if reason := self.builder.llm.why_not_packed:
            reasons["packing"] = f"{reason}, so rows are grouped by length and padded"
        if self._stage.data.features:
            reasons["encoder_cache"] = "`data.features` replaces Whisper and its cache"
        elif not self.builder.can_cache:
            reasons["encoder_cache"] = "this run has its own encoder weights, so the encoder's outputs are not cached"
        elif self._stage.data.augment.uncacheable:
            reasons["encoder_cache"] = ""  # the planner's own note says what this costs
        return reasons

    def _notes(self, settings: Settings, parent: StageOutput | None) -> Iterator[str]:
        stage = self._stage
        # An `init_from` that has not finished yet may train any part.
        random = self.builder.family.random_parts if parent or not stage.init_from else ()
        inherited = {name.partition(".")[0] for name in (parent.shapes if parent else ()) if ".lora_" not in name}
        for part in (part for part in random if part not in inherited):
            if part == "projector" and settings.quantization != "none":
                yield (
                    "warning: an untrained projector is used with a quantized LLM, and may learn poorly; "
                    "if you can, train the projector unquantized first and start from that run with `init_from`"
                )
            if part not in stage.train:
                yield f"warning: the {part} is random and stays frozen; add it to `train`, or set `init_from`"
            elif part == "encoder" and stage.encoder_lora:
                yield "warning: the encoder is random and only adapters train; drop `encoder_lora` or set `init_from`"
        if isinstance(encoder := self.builder.encoder, PretrainedEncoder) and encoder.source.nf4:
            yield "an audio encoder or projector is never held in NF4, so any such layers are dequantized as they load"
        if stage.model.language and stage.data.prompt:
            yield "`data.prompt` is ignored: with `model.language`, the model learns from audio and transcripts alone"
        yield from self._warnings_on_older_weights(parent)
        yield from self.builder.llm.notes(settings)
        yield from self.builder.family.notes(settings)
        yield from warnings_on_end_of_turn(self.builder, stage, settings, parent)

    def _warnings_on_older_weights(self, parent: StageOutput | None) -> Iterator[str]:
        with suppress(LowresError):  # a plan without data may have no tokenizer, and a launch reports a damaged run
            record = saved_record(RunFolder.of(Path(self._stage.output_dir))) or (parent and parent.record)
            if record and not record.trained_on_generation_prompt and self.builder.chat.spec.has_generation_prompt:
                yield (
                    "warning: an earlier lowres trained these weights without the chat template's generation prompt; "
                    "training and evaluation now use it, so the loss is higher, but `lowres generate` asks as before"
                )

    def cache(self, settings: Settings) -> EncoderCache | None:
        if not (settings.encoder_cache and self.builder.can_cache):
            return None
        spec = self._stage.model
        unopened = EncoderCache(self.builder, settings.dtype, window=spec.window)
        return self._caches.setdefault(settings.dtype, unopened)

    def sizes(self, example: Example) -> Sizes:
        return tuple(example[name] for name in _SIZES)

    def all_sizes(self, index: Index) -> np.ndarray:
        return np.stack([index.column(name).astype(np.int32) for name in _SIZES], axis=1)

    def _shared_prefix(self, example: Example) -> SharedPrefix:
        sizes, usual = self.sizes(example), [*self.builder.chat.before_audio, AUDIO]
        if len(example["clips"]) == 1 and example["pieces"][0][: len(usual)] == usual:
            return SharedPrefix(example["group"], (0, *sizes[1:]))
        return SharedPrefix(object(), sizes)

    def possible_sizes(self) -> list[Sizes]:
        data, shares = self._stage.data, [eighths / 8 for eighths in range(1, 9)]
        # At worst, all of a row's text is the response.
        return [
            (ceil(self._max_samples * audio), 0, ceil(data.max_tokens * text), 1) for audio in shares for text in shares
        ]

    def _limits(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        samples, context, targets, _ = sizes.T
        return {"data.max_seconds": np.ceil(samples / (SAMPLE_RATE // 100)) / 100, "data.max_tokens": context + targets}

    def describe(self, example: Example) -> str:
        return describe(example)

    def collate(self, examples: Sequence[Example], settings: Settings) -> AudioTextBatch:
        builder, row_clips = self.builder, [clips_of(example) for example in examples]
        numbers = {clip: number for number, clip in enumerate(dict.fromkeys(chain.from_iterable(row_clips)))}
        if not numbers:  # every module must still run, or under ZeRO the other ranks would wait for this one
            clips = builder.dummy_clips(1, 0, self._model_settings(settings))
        elif self._stage.data.features:
            clips = builder.clips_from_frames([self._features(clip, settings) for clip in numbers])
        elif cache := self.cache(settings):
            clips = builder.clips_from_frames([cache.frames(clip) for clip in numbers])
        else:
            clips = builder.clips_from_waves([self._augmenter.read(clip, epoch_of(examples)) for clip in numbers])
            self._augmenter.mask(clips.values.numpy(), list(numbers), epoch_of(examples))
        rows = [([numbers[it] for it in used], row["pieces"]) for used, row in zip(row_clips, examples, strict=True)]
        return builder.batch(clips, len(builder.chat.before_audio), rows, settings)

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> AudioTextBatch:
        """Make a dummy batch whose rows share only the chat template's opening, as all real rows do."""
        samples, context, targets, clips = sizes
        # When planning without data there is no context, and there may be no tokenizer.
        opening = min(context, len(self.builder.chat.before_audio)) if context else 0
        # Not 0, which may be padding: an embedding of zeros gives Gemma 3n gradients that are not finite.
        token = [self.builder.llm.rows // 2]
        pieces = [token * opening + [AUDIO] * clips + token * (context - opening), token * targets]
        rows = [(range(row * clips, (row + 1) * clips), pieces) for row in range(count)]
        audio = self.builder.dummy_clips(count * clips, samples, self._model_settings(settings))
        return self.builder.batch(audio, opening, rows, settings)

    def loss(self, model: nn.Module, batch: AudioTextBatch) -> Tensor:
        return model(batch)

    def metrics(self, model: nn.Module, batch: AudioTextBatch) -> dict[str, MetricSum]:
        return {"loss": MetricSum(self.loss(model, batch), len(batch.target_ids))}

    def _model_settings(self, settings: Settings) -> Settings:
        """Turn `encoder_cache` on if `data.features` is set: to the model, features from files are cached frames."""
        return settings.changed(encoder_cache=True) if self._stage.data.features else settings

    def _features(self, clip: Clip, settings: Settings) -> Tensor:
        by_layer = torch.from_numpy(read_features(Path(clip.path), self.builder.encoder.features_shape or []))
        return by_layer.transpose(0, 1).flatten(1).to(TORCH_DTYPES[settings.dtype])
