"""The thinker of Qwen2.5-Omni, on audio and text."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, Qwen2Config
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.device.cuda import send
from lowres.models.families.native import Native
from lowres.models.families.qwen2_audio import MaskedWhisper, unpadded_mels
from lowres.models.families.towers import Tower
from lowres.models.pretrained import Pretrained

_MAX_SECONDS = 300  # its feature extractor cuts longer audio


class _Tower(MaskedWhisper):
    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.max_samples = _MAX_SECONDS * SAMPLE_RATE

    def stock(self) -> nn.Module:
        stock: Any = stock_code.Qwen2_5OmniAudioEncoder(self.config)
        stock.proj = nn.Identity()  # this layer is loaded separately, as the projector
        del stock.audio_bos_eos_token  # never read
        return stock

    def mel_frames(self, samples: int) -> int:
        return unpadded_mels(samples) + 4

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        """Encode one clip, with indices computed on the host. The stock model would read them back from the device."""
        length = unpadded_mels(samples)
        lengths, window = torch.tensor([length]), 2 * self.config.n_window
        chunk_lengths = torch.tensor([min(window, length - start) for start in range(0, length, window)])
        indices = {
            "chunk_lengths": chunk_lengths,
            "valid_indices": stock_code.get_valid_indices(chunk_lengths),
            "pool_indices": stock_code.get_pool_indices(lengths),
        }
        return stock(
            padded_feature=pad_sequence(list(mels[:, :length].T.split(window)), batch_first=True).mT,
            cu_seqlens=stock_code.get_audio_cu_seqlens(chunk_lengths),
            **send(indices, mels.device),
        ).last_hidden_state


class Qwen25Omni(Native):
    tower = _Tower
    projector_path = f"{Tower.PATH}.proj"

    def stock_class(self) -> Any:
        return stock_code.Qwen2_5OmniThinkerForConditionalGeneration

    def stock_config(self, config: Any) -> Any:
        return getattr(config, "thinker_config", config)

    def stock_projector(self) -> nn.Module:
        return nn.Linear(self.config.audio_config.d_model, self.config.audio_config.output_dim)

    def text_config(self) -> PreTrainedConfig:
        """Return a Qwen2 config. Without images the three position axes are equal, so the LLM is a plain Qwen2."""
        known = Qwen2Config().to_dict().keys() - {"model_type"}
        values = {name: value for name, value in self.config.text_config.to_dict().items() if name in known}
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": values["rope_parameters"]["rope_theta"]}
        values["tie_word_embeddings"] = bool(getattr(self.config, "tie_word_embeddings", False))
        return Qwen2Config(**values)
