"""Qwen3-ASR. Its user's turn holds only audio, and its processor puts a prompt in the system turn."""

from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import Qwen3ASRConfig, Qwen3ASRFeatureExtractor
from transformers.models.qwen3_asr import modeling_qwen3_asr as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer
from lowres.models.families.native import Native
from lowres.models.families.towers import HOP, Tower, halved

_MIN_SAMPLES = 8_000  # its feature extractor pads shorter audio to this length


def _unpadded_mels(samples: int) -> int:
    return max(samples, _MIN_SAMPLES) // HOP


class _Tower(Tower):
    def stock(self) -> nn.Module:
        return stock_code.Qwen3ASREncoder(self.config)

    @cached_property
    def extractor(self) -> Any:
        return Qwen3ASRFeatureExtractor(feature_size=self.mel_bins)  # the authors' files name Whisper's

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
    encoder: _Tower
    may_tie_head = True
    file_renames = MappingProxyType({r"^thinker\.audio_tower\.proj(\d)\.": r"model.multi_modal_projector.linear_\1."})
    template = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\n<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}"
        "{{ audio_bos_token + audio_token + audio_eos_token if part.type == 'audio' else part.text }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )

    def stock_class(self) -> Any:
        return stock_code.Qwen3ASRForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.Qwen3ASRMultiModalProjector(self.config)

    def stock_config(self, config: Any) -> Any:
        """Convert the config of the authors' own repositories, whose names lack `-hf`, to transformers' layout."""
        if not (nested := getattr(config, "thinker_config", None)):
            return config
        self.why_no_adapter = "transformers does not load its layout"
        audio, text = dict(nested["audio_config"]), dict(nested["text_config"])
        # Its three position axes are always equal, so the LLM is a plain Qwen3.
        ropes = [text.pop(name, None) or {} for name in ("rope_scaling", "rope_parameters")]
        theta = text.pop("rope_theta", None) or ropes[1]["rope_theta"]
        text |= {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": theta}}
        return Qwen3ASRConfig(
            audio_config=audio | {"model_type": "qwen3_asr_encoder"},
            text_config=text,
            audio_token_id=nested["audio_token_id"],
            tie_word_embeddings=text.get("tie_word_embeddings", False),
        )

    def load_stock(self) -> Any:
        renames = {**self.file_renames, r"^thinker\.model\.": "model.language_model.", r"^thinker\.lm_head": "lm_head"}
        renames[r"^thinker\.audio_tower\."] = "model.audio_tower."
        return self.source.model(self.stock_class(), self.config, "auto", key_mapping=renames)

    def finish_merge(self, model: Any, folder: Path) -> None:
        if (folder / "preprocessor_config.json").exists():
            self.encoder.extractor.save_pretrained(folder)

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        return super().chat_spec(tokenizer).changed(prompt_is_system=True, heading=["language None", "<asr_text>"])
