"""The base class of "native" audio-LLMs, which transformers itself implements. "Stock" means transformers' version.

Their parts are loaded separately, and the LLM as a plain causal LM, so that every speed-up applies to them.
"""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedConfig, ProcessorMixin
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE as LANGUAGE_CODES

from lowres.config.stage import ModelSpec
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.errors import LowresError
from lowres.models.chat import ChatSpec, Transcription
from lowres.models.chat_template import AudioTemplate, LlmTokenizer, read_chat_spec
from lowres.models.families.base import Family
from lowres.models.families.stock_parts import load_part, prefix_pattern, renamed
from lowres.models.families.towers import Tower
from lowres.models.llm import INNER_LLM_RENAMES, LanguageModel
from lowres.models.pretrained import Pretrained
from lowres.models.projectors import Projector


class StockProjector(Projector):
    def __init__(self, stock: nn.Module, window: int) -> None:
        super().__init__(0, 0, window)
        self.stock = stock

    def forward(self, frames: Tensor) -> Tensor:
        return self.stock(frames)


class Native(Family):
    tower: ClassVar[type[Tower]]
    projector_path: ClassVar[str] = "model.multi_modal_projector"
    projector_class: ClassVar[type[StockProjector]] = StockProjector
    # From the names in a released layout to the stock model's, where transformers has no such conversion.
    file_renames: ClassVar[Mapping[str, str]] = {}
    # If false, the stock model never ties its head to its embeddings, whatever the config says.
    may_tie_head: ClassVar[bool] = False
    # A replacement chat template, for a model whose own cannot render a whole conversation.
    template: ClassVar[str | None] = None
    why_no_adapter: str | None = None  # if a run can be exported only merged

    def __init__(self, source: Pretrained, config: Any, spec: ModelSpec) -> None:
        self.source, self.spec = source, spec
        self.config = self.stock_config(config)
        if (audio_config := getattr(self.config, self.tower.config_name)) is None:
            fix = "use a size of it that takes audio, or name it as `model.llm` beside a `model.encoder`"
            raise LowresError(f"{source.name} has no audio encoder", key=source.key, fix=fix)
        self.encoder = self.tower(source, copy.deepcopy(audio_config))
        self.llm = LanguageModel(source, self.text_config(), INNER_LLM_RENAMES)

    @abstractmethod
    def stock_class(self) -> Any: ...

    @abstractmethod
    def stock_projector(self) -> nn.Module: ...

    def stock_config(self, config: Any) -> Any:
        """Return the config of `stock_class`, given that of the model's files."""
        return config

    def text_config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self.config.text_config)
        config.tie_word_embeddings = self.may_tie_head and self.config.tie_word_embeddings
        return config

    def projector(self, llm_width: int, *, weights: bool) -> Projector:
        with loading_whole():  # or ZeRO-3 would shard a Q-Former before its weights are in
            stock = self.stock_projector()
        if weights:
            load_part(stock, self.source, self.projector_path, self.file_renames)
        return self.projector_class(stock, self.window)

    def load_stock(self) -> Any:
        """Load the whole stock model, as an export needs it."""
        return self.source.model(self.stock_class(), self.config, "auto")

    def finish_merge(self, model: Any, folder: Path) -> None:
        """Complete a merged export. `model` has the run's tensors by now, and `folder` the model's small files."""

    def audio_template(self, tokenizer: Any) -> AudioTemplate:
        return AudioTemplate(self.template or self._read_template(), self.config.audio_token_id)

    def chat_spec(self, tokenizer: LlmTokenizer) -> ChatSpec:
        spec = read_chat_spec(self.source, self.spec.system_prompt, self.audio_template(tokenizer.stock), tokenizer)
        if self.transcription and self.spec.language:
            spec = spec.changed(transcription=Transcription.of(*self.transcription, self.spec.language, LANGUAGE_CODES))
        # The pretrained model may end its answers with a token that its template never prints there.
        with suppress(LowresError):
            ends = self.source.load(GenerationConfig, "generation_config.json").eos_token_id
            return spec.changed(other_stop_ids=[ends] if isinstance(ends, int) else ends or [])
        return spec

    def stock_name(self, stored: str) -> str:
        """Convert the name of a run's tensor to its name in the stock model."""
        prefixes = {
            "encoder.stock": self.tower.PATH,
            "projector.stock": self.projector_path,
            "llm.model": "model.language_model",
        }
        for ours, theirs in prefixes.items():
            if stored.startswith(f"{ours}."):
                return theirs + stored.removeprefix(ours)
        return stored.removeprefix("llm.")

    def stored_name(self, stock: str) -> str:
        paths = {self.projector_path: "projector.stock.", self.tower.PATH: "encoder.stock."}
        renames = {prefix_pattern(path): ours for path, ours in paths.items()}
        renames |= {pattern: f"llm.{ours}" for pattern, ours in INNER_LLM_RENAMES.items()}
        return renamed(renamed(stock, self.file_renames), renames | {"^": "llm."})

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
