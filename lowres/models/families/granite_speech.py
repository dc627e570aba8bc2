"""Granite Speech: a conformer, a Q-Former over windows of its frames, and Granite."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function
from transformers.models.granite_speech import modeling_granite_speech as stock_code

from lowres.config.stage import ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat_template import AudioTemplate
from lowres.models.families.native import Native
from lowres.models.families.own_adapter import add_own_adapter, merge_own_adapter
from lowres.models.families.towers import HOP, Tower
from lowres.models.pretrained import Pretrained

_FFT_SAMPLES, _WINDOW_SAMPLES = 512, 400
_RANGE = 8  # in powers of ten, below a clip's loudest bin


class _Tower(Tower):
    PATH, config_name = "model.encoder", "encoder_config"
    lora_targets = ("to_q", "to_kv")
    window: int

    @property
    def mel_bins(self) -> int:
        return self.config.input_dim // 2  # the encoder reads mel frames in pairs

    def stock(self) -> nn.Module:
        return stock_code.GraniteSpeechCTCEncoder(self.config)

    def frames(self, samples: int) -> int:
        """Count whole windows of frames, since the last one gives as many tokens as any other."""
        frames = self.mel_frames(samples) // 2
        return frames + -frames % self.window

    def mel_frames(self, samples: int) -> int:
        return (max(samples, HOP) // HOP + 1) // 2 * 2

    def mels(self, wave: np.ndarray) -> Tensor:
        """Compute what the stock feature extractor does. That needs torchaudio."""
        logs = spectrogram(
            np.pad(wave, (0, max(0, HOP - len(wave)))),
            window_function(_WINDOW_SAMPLES, frame_length=_FFT_SAMPLES),
            _FFT_SAMPLES,
            HOP,
            power=2.0,
            mel_filters=mel_filter_bank(_FFT_SAMPLES // 2 + 1, self.mel_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE),
            log_mel="log10",
        )
        return torch.from_numpy(np.maximum(logs, logs.max() - _RANGE) / 4 + 1)

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        pairs = mels[:, : self.mel_frames(samples)].T.reshape(1, -1, self.config.input_dim)
        frames = stock(pairs).last_hidden_state[0]
        return pad(frames, (0, 0, 0, self.frames(samples) - len(frames)))


class GraniteSpeech(Native):
    tower = _Tower
    projector_path = "model.projector"
    may_tie_head = True
    encoder: _Tower

    def __init__(self, source: Pretrained, config: Any, spec: ModelSpec) -> None:
        super().__init__(replace(source, has_own_adapter=config.has_lora_adapter), config, spec)
        self.stack = config.downsample_rate
        self.window = self.encoder.window = config.window_size
        self.why_no_adapter = "it has an adapter of its own" if config.has_lora_adapter else None

    def complete_llm(self, llm: nn.Module, *, weights: bool) -> None:
        if self.source.has_own_adapter:
            add_own_adapter(llm, self.source, weights=weights)

    def finish_merge(self, model: Any, folder: Path) -> None:
        """Merge its own adapter into the weights, so that a server needs no adapter."""
        if self.source.has_own_adapter:
            merge_own_adapter(model.model.language_model, self.source)
            model.config.has_lora_adapter = False

    def stock_class(self) -> Any:
        return stock_code.GraniteSpeechForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        config = copy.deepcopy(self.config)
        # As in encoders, dropout would vary with the rank and the micro-batch.
        config.projector_config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
        projector: Any = stock_code.GraniteSpeechEncoderProjector(config)
        # One set of queries attends to many windows. A GPU's fused attention kernels do not broadcast so.
        projector.qformer.set_attn_implementation("eager")
        return projector

    def audio_template(self, tokenizer: Any) -> AudioTemplate:
        return super().audio_template(tokenizer)._replace(takes_parts=False)
