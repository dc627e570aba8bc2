"""Any supported encoder and any causal LM, with a new projector between them."""

from lowres.config.stage import ModelSpec
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer, read_chat_spec
from lowres.models.encoders.registry import find_encoder
from lowres.models.families.base import Family
from lowres.models.llm import LanguageModel
from lowres.models.pretrained import source_of
from lowres.models.projectors import PROJECTORS, Projector


class Composed(Family):
    random_parts = ("projector",)

    def __init__(self, spec: ModelSpec) -> None:
        self._system_prompt = spec.system_prompt
        self._projector = PROJECTORS[spec.projector.type]
        self.encoder = find_encoder(spec)
        self.llm = LanguageModel(source_of(spec, "llm"))
        self.stack = spec.projector.stack
        self.window = self._projector.tokens_per_window * self.stack

    def projector(self, llm_width: int, *, weights: bool) -> Projector:
        return self._projector(self.encoder.width, llm_width, self.stack)

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        return read_chat_spec(self.llm.source, self._system_prompt, words=tokenizer)
