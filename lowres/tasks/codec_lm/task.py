"""The codec LM's implementation of the task protocol."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pyarrow import compute
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.data.audio import SAMPLE_RATE
from lowres.data.batching import Sizes
from lowres.data.checking import CheckedData
from lowres.data.examples import clips_of, describe
from lowres.data.index import Example, Index
from lowres.data.speeds import with_speeds
from lowres.models.batches import NO_CLIPS, AudioTextBatch
from lowres.models.codec_lm import CodecLmBuilder
from lowres.models.forward_check import require_stock_forward
from lowres.models.lora import by_stored_name
from lowres.run.base_models import model_identity
from lowres.run.lineage import StageOutput
from lowres.tasks.codec_lm.speaking import SampleGenerator
from lowres.tasks.codec_lm.tokenization import PromptRules
from lowres.tasks.front_end_cache import FrontEndCache, FrontEndSpec
from lowres.tasks.protocol import MetricSum, PretrainedFiles, TaskOptions

_SIZES = ("samples", "context")


class CodecLmTask:
    """Trains a causal LM to continue a text with its clip's codes. The sizes are a clip's samples and prompt tokens."""

    def __init__(self, stage: Stage, lora: LoraSpec | None) -> None:
        self._stage = stage
        self.builder = builder = CodecLmBuilder(stage.model, lora)
        llm, codec, name = builder.llm, builder.codec, builder.codec.source.name
        self._cache = FrontEndCache(
            FrontEndSpec(
                name,
                lambda: [model_identity(name), codec.codebooks],
                codec.build_encoder,
                codec.sample_rate,
                codec.shape,
                torch.int32,
            )
        )
        reason = llm.why_not_packed
        self.options = TaskOptions(
            max_micro_batch=64,
            uniform_layers=llm.has_uniform_layers,
            unsupported={"packing": f"{reason}, so rows are grouped by length and padded"} if reason else {},
            recorded={"lora": builder.lora},
            recorded_of_data=self._speakers,
            predictor=SampleGenerator(builder, self._cache, stage),
            cache=self._cache.if_enabled,
            limits=self._limits,
            notes=self._notes,
            pretrained_files=self._pretrained_files,
            stored_in_nf4=llm.source.key if llm.source.nf4 else None,
            check_model=lambda model, *where: require_stock_forward(model, llm, NO_CLIPS, *where),
        )

    @cached_property
    def text_rules(self) -> PromptRules:
        return PromptRules.of(self.builder)

    def read(self, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        data = self.text_rules.check(self._stage.data, split, earlier)
        return with_speeds(data, self.text_rules.at_speed) if split == "train" else data

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        return self.builder.build(settings, self._stage.train, self._stage.seed, device)

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        return dict(by_stored_name(model))

    def _speakers(self, index: Index | None, parent: StageOutput | None) -> dict[str, Any]:
        counts = Counter[tuple[int, ...]]()
        for pieces in index.cells("pieces", np.arange(len(index))) if index else ():
            prompts = compute.list_element(pieces, 0).to_pylist()
            counts.update(tuple(self.builder.vocabulary.speaker_in(prompt)) for prompt in prompts)
        names = [self.builder.tokenizer.stock.decode(list(ids)).strip() for ids, _ in counts.most_common()]
        return {"speakers": list(dict.fromkeys([*names, *(parent.record.speakers if parent else ())]))}

    def _pretrained_files(self) -> PretrainedFiles:
        llm, codec = self.builder.llm, self.builder.codec
        total = llm.stored_bytes() + codec.source.stored_bytes(codec.load(torch.device("meta")), ())
        return PretrainedFiles(total, llm.source.declared_dtype(), llm.spared_weights() if llm.source.nf4 else 0)

    def _notes(self, settings: Settings, _: StageOutput | None) -> Iterator[str]:
        if self._stage.data.prompt:
            yield "`data.prompt` is ignored: this model's input is a row's text and its speaker"
        if self._stage.eval.samples and not self._stage.data.has_eval:
            yield "the report will have no samples to play, since there is no `data.eval` or `data.eval_fraction`"
        if not settings.encoder_cache:
            yield "without `encoder_cache`, the codec runs on the CPU for every row of every epoch, which is slow"
        yield from self.builder.llm.notes(settings)

    def sizes(self, example: Example) -> Sizes:
        return tuple(example[name] for name in _SIZES)

    def all_sizes(self, index: Index) -> np.ndarray:
        return np.stack([index.column(name).astype(np.int32) for name in _SIZES], axis=1)

    def possible_sizes(self) -> list[Sizes]:
        data, shares = self._stage.data, [eighths / 8 for eighths in range(1, 9)]
        samples = data.max_seconds * SAMPLE_RATE
        return [(ceil(samples * audio), ceil(data.max_tokens * text)) for audio in shares for text in shares]

    def _limits(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        return {"data.max_seconds": np.ceil(sizes[:, 0] / (SAMPLE_RATE // 100)) / 100, "data.max_tokens": sizes[:, 1]}

    def describe(self, example: Example) -> str:
        return describe(example)

    def collate(self, examples: Sequence[Example], settings: Settings) -> AudioTextBatch:
        vocabulary, rows = self.builder.layout, []
        for example in examples:
            prompt, (_, *end) = example["pieces"]
            codes = self._cache.output(clips_of(example)[0], settings)
            rows.append([prompt, vocabulary.tokens(codes.numpy()) + end])
        return self.builder.batch(rows, settings, opening=prompt.index(vocabulary.mark("speaker")) + 1)

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> AudioTextBatch:
        """Make a dummy batch whose rows share only their first token, as all real rows do."""
        (samples, context), ids = sizes, self.builder.layout.ids
        positions = self.builder.llm.max_positions or 2**31
        targets = min(self.builder.layout.count_codes(samples) + 1, positions - 2)
        context = max(2, min(context, positions - targets))
        rows = [[[ids[0]] + [ids[row % len(ids)]] * (context - 1), [ids[-1]] * targets] for row in range(count)]
        return self.builder.batch(rows, settings, opening=1)

    def loss(self, model: nn.Module, batch: AudioTextBatch) -> Tensor:
        return model(batch)

    def metrics(self, model: nn.Module, batch: AudioTextBatch) -> dict[str, MetricSum]:
        return {"loss": MetricSum(self.loss(model, batch), len(batch.target_ids))}
