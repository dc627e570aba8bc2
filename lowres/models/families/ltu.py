"""LTU and LTU-AS (Gong et al., 2023), reimplemented from their design."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer, read_instruction_spec
from lowres.models.encoders.cav_mae import CavMae
from lowres.models.encoders.ltu_as import Tltr, WhisperLayers
from lowres.models.families.base import Family
from lowres.models.llm import LanguageModel
from lowres.models.pretrained import source_of
from lowres.models.projectors import Projector


class _NormedLinear(Projector):
    def __init__(self, encoder_width: int, llm_width: int) -> None:
        super().__init__(encoder_width, llm_width, 1)
        self.output = nn.Linear(encoder_width, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.output(layer_norm(frames, frames.shape[-1:]))


class Ltu(Family):
    random_parts = ("encoder", "projector")

    def __init__(self, spec: ModelSpec) -> None:
        self.encoder = CavMae()
        self.llm = LanguageModel(source_of(spec, "llm"))
        self._width = self.encoder.width

    def projector(self, llm_width: int, *, weights: bool) -> Projector:
        return _NormedLinear(self._width, llm_width)

    def notes(self, settings: Settings) -> Iterator[str]:
        yield "no export as gguf or vllm: llama.cpp and vLLM have neither LTU nor LTU-AS"

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        return read_instruction_spec(self.llm.source, tokenizer)


class LtuAs(Ltu):
    pools = True

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.encoder = WhisperLayers(spec)
        self._width = self.encoder.config.d_model

    def pooler(self) -> nn.Module:
        assert self.encoder.features_shape
        return Tltr(*self.encoder.features_shape)
