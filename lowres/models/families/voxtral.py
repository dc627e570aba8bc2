"""Voxtral, on one window of 30 s, all of which becomes tokens."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, TokenizersBackend
from transformers.models.voxtral import modeling_voxtral as stock_code

from lowres.config.settings import Settings
from lowres.models.families.native import Native
from lowres.models.families.qwen2_audio import MaskedWhisper
from lowres.models.pretrained import Pretrained


class _Tower(MaskedWhisper):
    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.width = config.intermediate_size  # several frames, joined

    def stock(self) -> nn.Module:
        return stock_code.VoxtralEncoder(self.config)

    def frames(self, samples: int) -> int:
        return self.config.max_source_positions * self.config.hidden_size // self.width

    def mel_frames(self, samples: int) -> int:
        return 2 * self.config.max_source_positions

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        return stock(mels[None]).last_hidden_state.reshape(-1, self.width)


class Voxtral(Native):
    tower = _Tower
    # Its chat format is code in mistral-common, not a template. This class reads tekken.json without that package.
    tokenizer_class = TokenizersBackend
    template = (
        "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('Voxtral takes no system prompt') }}"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% else %}[INST]{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[BEGIN_AUDIO][AUDIO]' if part.type == 'audio' else part.text }}{% endfor %}{% endif %}[/INST]"
        "{% endif %}{% endfor %}"
    )
    transcription = ("lang:", "[TRANSCRIBE]")

    def notes(self, settings: Settings) -> Iterator[str]:
        if self.spec.new_tokens:
            yield "no export if `model.new_tokens` has a token that tekken.json lacks, since that file cannot hold it"

    def stock_class(self) -> Any:
        return stock_code.VoxtralForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.VoxtralMultiModalProjector(self.config)
