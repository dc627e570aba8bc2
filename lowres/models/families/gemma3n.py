"""Gemma 3n, without its vision tower. Every clip is padded to the tokens of 30 s."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import LlamaConfig
from transformers.models.gemma3n import modeling_gemma3n as stock_code

from lowres.config.stage import ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat_template import AudioTemplate
from lowres.models.families.native import Native, StockProjector
from lowres.models.families.towers import HOP, Tower
from lowres.models.pretrained import Pretrained

# Its feature extractor pads a clip to a multiple of the first, and reads this many samples for each mel frame.
_PADDED_TO, _FRAME_SAMPLES = 128, 513
_VISION = "model.vision_tower."


class _Tower(Tower):
    layers_name = "conformer"
    tokens: int

    @property
    def mel_bins(self) -> int:
        return self.config.input_feat_size

    def stock(self) -> nn.Module:
        return stock_code.Gemma3nAudioEncoder(self.config)

    def frames(self, samples: int) -> int:
        return self.tokens

    def mel_frames(self, samples: int) -> int:
        samples = max(samples, _FRAME_SAMPLES)
        return (samples + -samples % _PADDED_TO - _FRAME_SAMPLES) // HOP + 1

    def mels(self, wave: np.ndarray) -> Tensor:
        padded = np.pad(wave, (0, max(0, _FRAME_SAMPLES - len(wave))))
        return self.extractor([padded], return_tensors="pt").input_features[0].T

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        """Encode a clip, and pad it with frames of zeros, which the projector replaces."""
        mels = mels[:, : self.mel_frames(samples)].T[None]
        frames = stock(mels, mels.new_zeros(mels.shape[:2], dtype=torch.bool)).last_hidden_state[0]
        return pad(frames, (0, 0, 0, self.tokens - len(frames)))


class _Projector(StockProjector):
    """Also embeds the padding and `<end_of_audio>`, which are the last and first tokens of its own small vocabulary."""

    def forward(self, frames: Tensor) -> Tensor:
        stock: Any = self.stock
        clips = self.in_windows(frames)[0]
        ids = torch.arange(2, device=frames.device) * (stock.vocab_size - 1) + stock.vocab_offset
        end, padding = stock(input_ids=ids)
        tokens = torch.where(clips.any(-1, keepdim=True), stock(inputs_embeds=clips), padding)
        return torch.cat([tokens[:, :-1], end.expand(len(clips), 1, -1)], dim=1).flatten(0, 1)[None]


class Gemma3n(Native):
    tower = _Tower
    projector_path = "model.embed_audio"
    projector_class = _Projector
    may_tie_head = True
    encoder: _Tower

    def __init__(self, source: Pretrained, config: Any, spec: ModelSpec) -> None:
        super().__init__(source, config, spec)
        self.window = self.encoder.tokens = config.audio_soft_tokens_per_image + 1  # with `<end_of_audio>`
        token_samples = HOP * 4 * config.audio_config.conf_reduction_factor
        self.encoder.max_samples = min(30 * SAMPLE_RATE, config.audio_soft_tokens_per_image * token_samples)

    def stock_class(self) -> Any:
        return stock_code.Gemma3nForConditionalGeneration

    def load_stock(self) -> Any:
        """Load it without building the vision tower, which needs timm. That tower's tensors are only carried over."""
        config, vision = copy.deepcopy(self.config), self.config.vision_config
        sizes = {name: getattr(vision, name) for name in ("hidden_size", "vocab_size", "vocab_offset")}
        vars(config)["vision_config"] = LlamaConfig(num_hidden_layers=0, num_attention_heads=1, **sizes)
        unused = tuple(f"{_VISION}{name}.weight" for name in ("embed_tokens", "norm"))
        model = self.source.model(self.stock_class(), config, "auto", unused)
        vars(model.config)["vision_config"], model.model.vision_tower = vision, nn.Module()
        for name, tensor in self.source.tensors(lambda name: name.startswith(_VISION)).items():
            *path, last = name.split(".")
            module = model
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, nn.Module())
                module = getattr(module, step)
            module.register_buffer(last, tensor)
        return model

    def stock_projector(self) -> nn.Module:
        return stock_code.Gemma3nMultimodalEmbedder(self.config.audio_config, self.config.text_config)

    def audio_template(self, tokenizer: Any) -> AudioTemplate:
        start = tokenizer.convert_ids_to_tokens(self.config.boa_token_id)
        return super().audio_template(tokenizer)._replace(around=(f"\n\n{start}", "\n\n"))
