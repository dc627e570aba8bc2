"""Any supported encoder and any causal LM, with a new projector between them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer, read_chat_spec
from lowres.models.encoders.registry import find_encoder
from lowres.models.families.base import Family
from lowres.models.llm import LanguageModel
from lowres.models.pretrained import source_of
from lowres.models.projectors import PROJECTORS, Projector
from lowres.models.served_tokenizer import without_space_prefix
from lowres.models.servers import SERVERS, why_not_served


class Composed(Family):
    random_parts = ("projector",)

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._projector = PROJECTORS[spec.projector.type]
        self.encoder = find_encoder(spec)
        self.llm = LanguageModel(source_of(spec, "llm"))
        self.stack = spec.projector.stack
        self.window = self._projector.tokens_per_window * self.stack

    def projector(self, llm_width: int, *, weights: bool) -> Projector:
        return self._projector(self.encoder.width, llm_width, self.stack)

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        chat = read_chat_spec(self.llm.source, self._spec.system_prompt, words=tokenizer)
        if self._spec.projector.type == "ultravox" and chat.tokenizer:
            return chat.changed(tokenizer=without_space_prefix(chat.tokenizer))
        return chat

    def why_not_served(self, kind: str) -> LowresError | None:
        """Return what keeps this model out of an export format of `SERVERS`."""
        return why_not_served(kind, self._spec, self.encoder, self.llm.config, lambda: self._tokenizer)

    def notes(self, settings: Settings) -> Iterator[str]:
        refusals: dict[str, LowresError] = {}
        with suppress(LowresError):  # a plan without data may have no tokenizer
            refusals |= ((kind, error) for kind in SERVERS if (error := self.why_not_served(kind)))
        for error in list(refusals.values())[:1]:
            yield f"no export as {' or '.join(refusals)}: {error.problem}; for that, {error.fix}"

    @cached_property
    def _tokenizer(self) -> str | None:
        return self.chat_spec(LlmTokenizer(self.llm.source)).tokenizer
