"""Whisper's implementation of the task protocol."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pyarrow import compute
from torch import Tensor, nn

from lowres.config.settings import Dtype, Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.data.audio import SAMPLE_RATE
from lowres.data.augmentation import Augmenter, epoch_of
from lowres.data.batching import Sizes
from lowres.data.checking import CheckedData
from lowres.data.examples import clips_of, describe
from lowres.data.index import Example, Index
from lowres.data.speeds import with_speeds
from lowres.errors import LowresError, first_few
from lowres.models.lora import by_stored_name
from lowres.models.whisper.builder import WhisperBuilder
from lowres.models.whisper.module import WhisperBatch
from lowres.models.whisper.vocabulary import ENGLISH
from lowres.run.folder import LabelSummary, TrainedEncoder
from lowres.run.lineage import StageOutput
from lowres.scoring.metrics import HIGHER_IS_BETTER
from lowres.tasks.encoder_cache import EncoderCache
from lowres.tasks.end_of_turn import warnings_on_end_of_turn
from lowres.tasks.protocol import MetricSum, PretrainedFiles, TaskOptions
from lowres.tasks.whisper.labels import LabelRules
from lowres.tasks.whisper.transcription import Transcriber

_SIZES = ("targets", "context")


class WhisperTask:
    """Trains Whisper to transcribe or translate.

    An example's sizes are its labels and its prompt's tokens. Its audio always takes a whole window.
    """

    def __init__(
        self,
        stage: Stage,
        lora: LoraSpec | None,
        trained_encoder: TrainedEncoder | None = None,
        labels: LabelSummary | None = None,
    ) -> None:
        _refuse_keys_of_audio_llms(stage)
        self._stage, self._augmenter = stage, Augmenter(stage)
        self.builder = builder = WhisperBuilder(stage.model, lora, trained_encoder)
        self.options = TaskOptions(
            max_micro_batch=64,
            uniform_layers=True,
            higher_is_better=HIGHER_IS_BETTER,
            unsupported=self._unsupported(),
            recorded={"lora": builder.lora, "encoder": builder.trained_encoder},
            recorded_of_data=self._label_summary,
            predictor=Transcriber(builder, stage, labels),
            cache=self.cache,
            limits=self._limits,
            notes=self._notes,
            pretrained_files=self._pretrained_files,
            stored_in_nf4=builder.source.key if builder.source.nf4 else None,
        )
        self._caches: dict[Dtype, EncoderCache] = {}

    @cached_property
    def text_rules(self) -> LabelRules:
        return LabelRules(vocabulary=self.builder.files.vocabulary, model=self._stage.model)

    def read(self, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        data, spec = self.text_rules.check(self._stage.data, split, earlier), self._stage.eval
        needs_loss = not spec.generation_metrics or (spec.steps and spec.best == "loss")
        if needs_loss and len(data.index) and not data.index.column("targets").any():
            problem = "every row of `data.eval` is longer than Whisper's window, so there is no loss to evaluate"
            raise LowresError(problem, key="data.eval", fix="set `eval.best: wer`")
        return with_speeds(data, self.text_rules.at_speed) if split == "train" else data

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        stage = self._stage
        generates = bool(stage.data.has_eval and stage.eval.generation_metrics)
        return self.builder.build(
            settings, stage.train, stage.seed, device, whole_encoder=stage.encoder_lora is None, generates=generates
        )

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        return dict(by_stored_name(model))

    def _pretrained_files(self) -> PretrainedFiles:
        builder = self.builder
        spared = builder.spared_weights() if builder.source.nf4 else 0
        return PretrainedFiles(builder.encoder.stored_bytes(), builder.source.declared_dtype(), spared)

    def _unsupported(self) -> dict[str, str]:
        # A row's memory is nearly all in the encoder's frames, and not in the decoder's tokens.
        reasons = {"packing": ""} | ({} if "encoder" in self._stage.train else {"selective_checkpointing": ""})
        reasons |= {"encoder_cache": ""} if self._stage.data.augment.uncacheable else {}
        if trained := self.builder.trained_encoder:
            reasons["encoder_cache"] = "this run has its own encoder weights, so the encoder's outputs are not cached"
            if trained.lora and "encoder" in self._stage.train and not self._stage.encoder_lora:
                reasons["quantization"] = "an encoder that has adapters is tuned in full, so nothing is quantized"
        return reasons

    def _notes(self, settings: Settings, parent: StageOutput | None) -> Iterator[str]:
        model = self._stage.model
        trained = self.builder.trained_encoder
        if self.builder.source.nf4 and settings.quantization == "none":
            yield "`model.pretrained` is stored in NF4, and is dequantized as it loads"
        elif self.builder.source.nf4 and not (trained and trained.lora):
            yield "an encoder without adapters is not held in NF4, so it is dequantized as it loads"
        for lacking, borrowed in model.language_tokens.items():
            yield f"`{lacking}` is trained under the token of `{borrowed}`, so other tools must be told that language"
        if given_up := [f"`{text}`" for text in self.builder.files.given_up]:
            yield (
                "Whisper's vocabulary cannot grow, so `model.new_tokens` take the places of its rarest tokens, "
                f"whose text is now spelt in smaller ones:{first_few(given_up)}"
            )
        yield from warnings_on_end_of_turn(self.builder, self._stage, settings, parent)
        if self._stage.data.prompt:
            yield "`data.prompt` is ignored: Whisper learns from audio and transcripts alone"
        if "previous_text_share" in model.model_dump() and not model.timestamps:
            yield "`model.previous_text_share` is ignored without `model.timestamps: true`"

    def _label_summary(self, index: Index | None, parent: StageOutput | None) -> dict[str, Any]:
        inherited, files = parent.record.labels if parent else None, self.builder.files
        if index is None:
            return {"labels": inherited}
        used: set[int] = set()
        for pieces in index.cells("pieces", np.arange(len(index))):
            used.update(compute.unique(pieces.flatten().flatten()).to_pylist())
        suppressed = used.intersection(files.suppressed_tokens).union(inherited.suppressed_tokens if inherited else ())
        no_text = len(files.vocabulary.header(ENGLISH, "transcribe", timestamps=False)) + 1
        summary = {
            "languages": [code for code, token in files.vocabulary.languages.items() if token in used],
            "tasks": [task for task, token in files.vocabulary.tasks.items() if token in used],
            "suppressed_tokens": sorted(suppressed),
            "silence": bool((index.column("targets") == no_text).any() or (inherited and inherited.silence)),
        }
        return {"labels": LabelSummary.model_validate(summary)}

    def cache(self, settings: Settings) -> EncoderCache | None:
        if not settings.encoder_cache or self.builder.trained_encoder:
            return None
        return self._caches.setdefault(settings.dtype, EncoderCache(self.builder, settings.dtype, window="padded"))

    def sizes(self, example: Example) -> Sizes:
        return tuple(example[name] for name in _SIZES)

    def all_sizes(self, index: Index) -> np.ndarray:
        return np.stack([index.column(name).astype(np.int32) for name in _SIZES], axis=1)

    def possible_sizes(self) -> list[Sizes]:
        most = min(self._stage.data.max_tokens, self.builder.config.max_target_positions)
        return [(ceil(most * eighths / 8), 0) for eighths in range(1, 9)]

    def _limits(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        seconds = min(self._stage.data.max_seconds, self.builder.encoder.max_samples / SAMPLE_RATE)
        return {"data.max_seconds": np.full(len(sizes), seconds), "data.max_tokens": sizes.sum(axis=1)}

    def describe(self, example: Example) -> str:
        return describe(example)

    def collate(self, examples: Sequence[Example], settings: Settings) -> WhisperBatch:
        if not (rows := [example for example in examples if example["targets"]]):  # the others are too long
            return self.dummy_batch((0, 0), 1, settings)
        clips = [clips_of(example)[0] for example in rows]
        if cache := self.cache(settings):
            audio = torch.stack([cache.frames(clip) for clip in clips])
        else:
            audio = self.builder.encoder.features([self._augmenter.read(clip, epoch_of(rows)) for clip in clips])
            self._augmenter.mask(audio.numpy(), clips, epoch_of(rows))
        return WhisperBatch.of(audio, [example["pieces"] for example in rows], encoded=cache is not None)

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> WhisperBatch:
        targets, context = sizes
        # The most labels and the longest prompt are in different rows, which are padded only to the longer.
        context = min(context, self.builder.config.max_target_positions - targets)
        return self.builder.dummy_batch([([0] * (context + 1), [0] * targets)] * count, settings)

    def loss(self, model: nn.Module, batch: WhisperBatch) -> Tensor:
        return model(batch)

    def metrics(self, model: nn.Module, batch: WhisperBatch) -> dict[str, MetricSum]:
        return {"loss": MetricSum(self.loss(model, batch), len(batch.target_ids))}


def _refuse_keys_of_audio_llms(stage: Stage) -> None:
    if others := [part for part in stage.train if part not in ("encoder", "decoder")]:
        raise LowresError(f"Whisper has no `{others[0]}`", key="train", fix="its parts are `encoder` and `decoder`")
    keys = [f"learning_rates.{part}" for part in ("projector", "llm") if getattr(stage.learning_rates, part)]
    for key in keys + ["model.system_prompt"] * (stage.model.system_prompt is not None):
        raise LowresError(f"`{key}` does not go with Whisper", key=key, fix="remove it")
