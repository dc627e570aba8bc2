"""What `ModelBuilder` needs from a family of audio-LLMs."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from lowres.config.stage import ModelPart
from lowres.models.chat import ChatSpec
from lowres.models.encoders.base import EncoderFamily
from lowres.models.llm import LanguageModel
from lowres.models.projectors import Projector


class Family(ABC):
    random_parts: ClassVar[tuple[ModelPart, ...]] = ()  # the parts that have no pretrained weights
    # If true, `encoder` always stays frozen, and the `pooler` after it is trained instead.
    pools: ClassVar[bool] = False
    encoder: EncoderFamily
    llm: LanguageModel
    stack = 1  # frames in one audio token
    window = 1  # frames that the projector reads at a time

    @abstractmethod
    def projector(self, llm_width: int, *, weights: bool) -> Projector: ...

    @abstractmethod
    def chat_spec(self) -> ChatSpec: ...

    def pooler(self) -> nn.Module:
        """Build the module that maps concatenated encoder frames to the same number of pooled frames."""
        raise NotImplementedError
