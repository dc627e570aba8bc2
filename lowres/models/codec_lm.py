"""Build a codec LM, which continues a text with a codec's tokens, and batches for it."""

from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from torch import nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelPart, ModelSpec
from lowres.engines.registry import engine_spec
from lowres.errors import LowresError
from lowres.models.batches import NO_CLIPS, AudioTextBatch, TokenRow, make_batch
from lowres.models.causal_lm import CausalLm
from lowres.models.chat import Pieces
from lowres.models.codecs.registry import find_codec
from lowres.models.codecs.vocabulary import CodecVocabulary
from lowres.models.llm import ANOTHER_LLM, LanguageModel
from lowres.models.llm_builder import LlmBuilder
from lowres.models.new_tokens import NewTokens
from lowres.models.per_layer_embeddings import table_shape
from lowres.models.pretrained import source_of


class CodecLmBuilder(LlmBuilder):
    def __init__(self, spec: ModelSpec, lora: LoraSpec | None) -> None:
        super().__init__(spec, LanguageModel(source_of(spec, "llm")), lora)
        self.codec = find_codec(spec)
        if table_shape(self.llm.config):
            problem = "this LLM's per-layer embeddings have no rows for a codec's tokens"
            raise LowresError(problem, key="model.llm", fix=ANOTHER_LLM)
        # Without `model.new_tokens`, a plan needs no tokenizer.
        first = self.tokenizer.rows if spec.new_tokens else self.llm.rows
        sizes = {it: getattr(self.codec, it) for it in ("codebooks", "codebook_size", "sample_rate", "frame_samples")}
        self.layout = CodecVocabulary(first=first, bos=[], **sizes)

    @cached_property
    def vocabulary(self) -> CodecVocabulary:
        """The `layout`, with what only the tokenizer knows."""
        stock = self.tokenizer.stock
        return self.layout.changed(bos=[it for it in stock("a").input_ids[:1] if it == stock.bos_token_id])

    @property
    def new_tokens(self) -> NewTokens:
        return super().new_tokens._replace(block=self.layout.ids)

    def build(self, settings: Settings, train: Collection[ModelPart], seed: int, device: torch.device) -> CausalLm:
        llm = self._load_llm(settings, seed, device, learns="llm" in train)
        for layer in (llm.get_input_embeddings(), llm.get_output_embeddings()):
            layer.requires_grad_(False)  # no text is a target, so these would only learn never to be chosen
        torch.manual_seed(seed + 2)
        self._prepare_llm(llm, settings, device, rows_learn=bool(train))
        return self._for_engine(CausalLm(llm, sharded=engine_spec(settings).shards_weights), settings)

    def batch(self, rows: Sequence[Pieces], settings: Settings, opening: int = 0) -> AudioTextBatch:
        varlen = settings.packing and settings.flash_attention and self.llm.suits_varlen
        return make_batch(NO_CLIPS, opening, [TokenRow([], pieces) for pieces in rows], settings, varlen=varlen)

    def largest_answer_pass(self, model: nn.Module, samples: int, tokens: int, settings: Settings) -> object:
        """Run the pass that takes the most memory when one text is spoken. It is only traced."""
        assert isinstance(model, CausalLm)
        length = tokens + self.layout.count_codes(samples)
        return model.fill_kv_cache(self.batch([[[0], [0] * min(length, self.llm.max_positions or length)]], settings))
