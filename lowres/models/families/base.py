"""What the blueprint needs from a kind of model."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from lowres.config.stage import ModelPart
from lowres.models.chat import ChatSpec
from lowres.models.encoders.base import EncoderFamily
from lowres.models.llm import LanguageModel
from lowres.models.projectors import Projector


class Family(ABC):
    random_parts: ClassVar[tuple[ModelPart, ...]] = ()  # that have no pretrained weights
    # Whether `encoder` always stays frozen, and it is the `pooler` after it that learns.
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
        """Maps frames that lie end to end to as many others."""
        raise NotImplementedError
