"""What `ModelBuilder` needs from a family of audio-LLMs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import nn
from transformers import AutoTokenizer

from lowres.config.settings import Settings
from lowres.config.stage import ModelPart
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import LlmTokenizer
from lowres.models.encoders.base import EncoderFamily
from lowres.models.llm import LanguageModel
from lowres.models.projectors import Projector


class Family(ABC):
    random_parts: ClassVar[tuple[ModelPart, ...]] = ()  # the parts that have no pretrained weights
    # If true, `encoder` always stays frozen, and the `pooler` after it is trained instead.
    pools: ClassVar[bool] = False
    # If the model has a transcription mode: the text before and after the language, where its prompt ends.
    transcription: ClassVar[tuple[str, str] | None] = None
    tokenizer_class: ClassVar[Any] = AutoTokenizer
    encoder: EncoderFamily
    llm: LanguageModel
    stack = 1  # frames in one audio token
    window = 1  # frames that the projector reads at a time

    @abstractmethod
    def projector(self, llm_width: int, *, weights: bool) -> Projector: ...

    @abstractmethod
    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec: ...

    def complete_llm(self, llm: nn.Module, *, weights: bool) -> None:  # noqa: B027
        """Add the frozen weights that the model has for its LLM beyond those of a plain causal LM."""

    def notes(self, settings: Settings) -> Iterator[str]:
        """Yield what a plan should say about this model."""
        yield from ()

    def stored_name(self, stock: str) -> str:
        """Convert the name of a tensor of the model that peft would adapt to its name in a run."""
        return f"llm.{stock}"

    def pooler(self) -> nn.Module:
        """Build the module that maps concatenated encoder frames to the same number of pooled frames."""
        raise NotImplementedError
