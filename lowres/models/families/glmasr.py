"""GLM-ASR, on one window of 30 s. Its encoder attends to the padding, but only the clip's own frames become tokens."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.glmasr import modeling_glmasr as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat import ChatSpec, TurnTemplate
from lowres.models.chat_template import LlmTokenizer
from lowres.models.families.native import Native
from lowres.models.families.towers import HOP, Tower, halved
from lowres.models.pretrained import Pretrained


class _Tower(Tower):
    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.width = config.intermediate_size  # several frames, joined
        self.max_samples = HOP * self.mel_frames(0)

    def stock(self) -> nn.Module:
        return stock_code.GlmAsrEncoder(self.config)

    def frames(self, samples: int) -> int:
        return max(1, halved(-(-samples // HOP)) * self.config.hidden_size // self.width)

    def mel_frames(self, samples: int) -> int:
        return 2 * self.config.max_position_embeddings

    def mels(self, wave: np.ndarray) -> Tensor:
        return self.extractor(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features[0]

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        return stock(mels[None]).last_hidden_state.reshape(-1, self.width)[: self.frames(samples)]


class GlmAsr(Native):
    tower = _Tower
    may_tie_head = True

    def stock_class(self) -> Any:
        return stock_code.GlmAsrForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.GlmAsrMultiModalProjector(self.config)

    def stock_config(self, config: Any) -> Any:
        """Tie the head only if the files lack one. The released config says to tie it, but its files have their own."""
        names = self.source.weight_names() if self.source.local_weight_files() else ["lm_head.weight"]
        if config.tie_word_embeddings and any(name.endswith("lm_head.weight") for name in names):
            config.tie_word_embeddings = False
            if self.spec.new_tokens:
                self.why_no_adapter = "its config ties its head, so peft would drop the new tokens' output rows"
        return config

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        spec = super().chat_spec(tokenizer)
        return spec.changed(plain=_ended_by_user(spec.plain), with_system=_ended_by_user(spec.with_system))


def _ended_by_user(template: TurnTemplate | None) -> TurnTemplate | None:
    """End the last answer as the earlier ones: GLM has no end-of-turn token, and stops at the next `<|user|>`."""
    return template.changed(closing=template.earlier[1]) if template and template.earlier else template
