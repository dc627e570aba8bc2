"""Qwen3-ASR. Its user's turn holds only audio, and its processor puts a prompt in the system turn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig
from transformers.models.qwen3_asr import modeling_qwen3_asr as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer
from lowres.models.families.native import Native, Tower
from lowres.models.families.qwen2_audio import HOP, halved

_MIN_SAMPLES = 8_000  # its feature extractor pads shorter audio to this length


def _unpadded_mels(samples: int) -> int:
    return max(samples, _MIN_SAMPLES) // HOP


class _Tower(Tower):
    def stock(self) -> nn.Module:
        return stock_code.Qwen3ASREncoder(self.config)

    def frames(self, samples: int) -> int:
        chunk = 2 * self.config.n_window
        whole, rest = divmod(_unpadded_mels(samples), chunk)
        return whole * halved(halved(halved(chunk))) + halved(halved(halved(rest)))

    def mel_frames(self, samples: int) -> int:
        return _unpadded_mels(samples) + -_unpadded_mels(samples) % (2 * self.config.n_window)

    def mels(self, wave: np.ndarray) -> Tensor:
        padded = np.pad(wave, (0, max(0, _MIN_SAMPLES - len(wave))))
        options = {"padding": True, "n_window": self.config.n_window, "return_tensors": "pt"}
        return self.extractor(padded, sampling_rate=SAMPLE_RATE, **options).input_features[0]

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        """Run the stock layers directly. The stock forward() reads indices back from the device in every layer."""
        chunk, frames = 2 * self.config.n_window, self.frames(samples)
        hidden = mels[:, : self.mel_frames(samples)].unflatten(1, (-1, chunk)).transpose(0, 1)[:, None]
        for convolution in (stock.conv2d1, stock.conv2d2, stock.conv2d3):
            hidden = gelu(convolution(hidden))
        hidden = stock.conv_out(hidden.permute(0, 3, 1, 2).flatten(2))
        frames_in_chunk = hidden.shape[1]
        hidden = (hidden + stock.positional_embedding(frames_in_chunk).to(hidden.dtype)).flatten(0, 1)[:frames]
        window = frames_in_chunk * (self.config.n_window_infer // chunk)
        starts = torch.tensor([*range(0, frames, window), frames], dtype=torch.int32)
        for layer in stock.layers:
            hidden = layer(hidden, starts)[0]
        return stock.ln_post(hidden)


class Qwen3Asr(Native):
    tower = _Tower
    template = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\n<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}"
        "{{ audio_bos_token + audio_token + audio_eos_token if part.type == 'audio' else part.text }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    )

    def stock_class(self) -> Any:
        return stock_code.Qwen3ASRForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.Qwen3ASRMultiModalProjector(self.config)

    def text_config(self) -> PreTrainedConfig:
        config = super().text_config()
        config.tie_word_embeddings = self.config.tie_word_embeddings
        return config

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        return super().chat_spec(tokenizer).changed(prompt_is_system=True, heading=["language None", "<asr_text>"])
