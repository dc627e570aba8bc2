"""Base classes for the "native" audio-LLMs, which transformers itself implements. "Stock" means transformers' version.

Their parts are loaded separately, and the LLM as a plain causal LM, so that every speed-up applies to them.
"""

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, AutoProcessor, AutoTokenizer, PreTrainedConfig, ProcessorMixin
from transformers.initialization import no_init_weights

from lowres.config.stage import ModelSpec
from lowres.engines.base import GATHER_WHOLE
from lowres.errors import LowresError, first_few
from lowres.models.chat import ChatSpec
from lowres.models.chat_template import AudioTemplate, LlmTokenizer, read_chat_spec
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.families.base import Family
from lowres.models.llm import LanguageModel
from lowres.models.pretrained import Pretrained
from lowres.models.projectors import Projector

# The prefixes that a part's name may have in a checkpoint. They depend on the model and the transformers version.
_PREFIX = r"^(?:thinker\.)?(?:model\.)?"
_LLM_RENAMES = {
    _PREFIX + r"language_model\.lm_head\.": "lm_head.",
    _PREFIX + r"language_model\.model\.": "model.",
    _PREFIX + r"language_model\.": "model.",
    r"^thinker\.model\.": "model.",
    r"^thinker\.lm_head\.": "lm_head.",
}


def _load_weights(module: nn.Module, source: Pretrained, path: str) -> nn.Module:
    """Load the stock model's weights under `path` into `module`, and return it."""
    prefix = re.compile(_PREFIX + re.escape(path.removeprefix("model.") + "."))
    found = {prefix.sub("", name): value for name, value in source.tensors(prefix.match).items()}
    parameters = dict(module.named_parameters())
    wrong = [f"{path}.{name}" for name, it in parameters.items() if name not in found or found[name].shape != it.shape]
    if wrong:
        raise LowresError(
            f"these weights of {source.name} did not load, and would be random:{first_few(wrong)}",
            key=source.key,
            fix="use a complete model, saved by save_pretrained()",
        )
    for name, parameter in parameters.items():
        parameter.data = found[name].to(parameter.dtype)
    return module


class _ClipByClip(nn.Module):
    def __init__(self, stock: nn.Module, encode: Callable[[Any, Tensor, int], Tensor]) -> None:
        super().__init__()
        self.stock = stock
        self._encode = encode
        setattr(self, GATHER_WHOLE, True)

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        clips = zip(features.to(next(self.stock.parameters()).dtype), samples, strict=True)
        return pad_sequence([self._encode(self.stock, mels, count) for mels, count in clips], batch_first=True)


class Tower(PretrainedEncoder):
    """A native model's audio encoder."""

    PATH = "model.audio_tower"

    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.width = config.d_model

    @abstractmethod
    def stock(self) -> nn.Module: ...

    @abstractmethod
    def mel_frames(self, samples: int) -> int:
        """Return the number of mel frames that `encode` reads."""

    @abstractmethod
    def mels(self, wave: np.ndarray) -> Tensor: ...

    @abstractmethod
    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        """Encode one clip to (frames, width). `mels` may be padded."""

    @cached_property
    def extractor(self) -> Any:
        return self.source.load(AutoFeatureExtractor, "preprocessor_config.json")

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        batch = self.dummy_features(len(waves), max(map(len, waves)))
        for row, wave in zip(batch, waves, strict=True):
            length = self.mel_frames(len(wave))
            row[:, :length] = self.mels(wave)[:, :length]
        return batch

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, self.config.num_mel_bins, self.mel_frames(samples))

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        with no_init_weights():
            stock = self.stock()
        for parameter in stock.parameters():
            parameter.data = torch.empty_like(parameter, dtype=dtype)
        return _ClipByClip(_load_weights(stock, self.source, self.PATH) if weights else stock, self.encode)


class _StockProjector(Projector):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__(0, 0, 1)
        self.stock = stock

    def forward(self, frames: Tensor) -> Tensor:
        return self.stock(frames)


class Native(Family):
    tower: ClassVar[type[Tower]]
    projector_path: ClassVar[str] = "model.multi_modal_projector"
    # A replacement chat template, for a model whose own cannot render a whole conversation.
    template: ClassVar[str | None] = None

    def __init__(self, source: Pretrained, config: Any, spec: ModelSpec) -> None:
        source.require_unquantized(config)
        self.source = source
        self.config = getattr(config, "thinker_config", config)
        self._system_prompt = spec.system_prompt
        self.encoder = self.tower(source, copy.deepcopy(self.config.audio_config))
        self.llm = LanguageModel(source, self.text_config(), _LLM_RENAMES)

    @abstractmethod
    def stock_class(self) -> Any: ...

    @abstractmethod
    def stock_projector(self) -> nn.Module: ...

    def text_config(self) -> PreTrainedConfig:
        """Return the LLM's config, with the head untied. Most of these models do that, whatever the config says."""
        config = copy.deepcopy(self.config.text_config)
        config.tie_word_embeddings = False
        return config

    def projector(self, llm_width: int, *, weights: bool) -> Projector:
        stock = self.stock_projector()
        return _StockProjector(_load_weights(stock, self.source, self.projector_path) if weights else stock)

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        audio = AudioTemplate(self.template or self._read_template(), self.config.audio_token_id)
        return read_chat_spec(self.source, self._system_prompt, audio, tokenizer)

    def stock_name(self, stored: str) -> str:
        """Convert the name of a run's tensor to its name in the stock model."""
        prefixes = {
            "encoder.stock": Tower.PATH,
            "projector.stock": self.projector_path,
            "llm.model": "model.language_model",
        }
        for ours, theirs in prefixes.items():
            if stored.startswith(f"{ours}."):
                return theirs + stored.removeprefix(ours)
        return stored.removeprefix("llm.")

    def stored_name(self, stock: str) -> str:
        paths = {self.projector_path: "projector.stock.", Tower.PATH: "encoder.stock."}
        renames = {_PREFIX + re.escape(path.removeprefix("model.") + "."): ours for path, ours in paths.items()}
        renames |= {pattern: f"llm.{ours}" for pattern, ours in _LLM_RENAMES.items()}
        found = (re.sub(pattern, ours, stock) for pattern, ours in renames.items() if re.match(pattern, stock))
        return next(found, super().stored_name(stock))

    def _read_template(self) -> str:
        """Read the model's chat template. The full processor is tried late: one that takes video needs torchvision."""
        path, revision = self.source.location
        with suppress(OSError):
            if template := ProcessorMixin.get_processor_dict(path, revision=revision)[0].get("chat_template"):
                return template["default"] if isinstance(template, dict) else template
        with suppress(ImportError):
            if template := getattr(self.source.load(AutoProcessor, "processor"), "chat_template", None):
                return template
        if template := self.source.load(AutoTokenizer, "tokenizer").chat_template:
            return template
        problem = f"{self.source.name} has no chat template"
        raise LowresError(problem, key=self.source.key, fix="add its processor's files")
