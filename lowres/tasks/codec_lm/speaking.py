"""Generate sound from prompts, and the samples of it that evaluation saves for the report."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lowres.config.sampling import Sampling
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.audio import SAMPLE_RATE
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.data.wav_files import flac_base64
from lowres.device.cuda import send
from lowres.models.batches import AudioTextBatch, Questions
from lowres.models.causal_lm import CausalLm
from lowres.models.codec_lm import CodecLmBuilder
from lowres.models.codecs.sampling import Sampler
from lowres.tasks.front_end_cache import FrontEndCache


class Spoken(NamedTuple):
    codes: np.ndarray  # (frames, codebooks)
    complete: bool  # False if the limit cut it


class Voice:
    """Turns prompts into codes with the LLM, and codes into samples with the codec, which stays on the CPU."""

    def __init__(self, builder: CodecLmBuilder) -> None:
        self._builder = builder

    def questions(self, prompts: Sequence[list[int]], samples: Sequence[int], settings: Settings) -> Questions:
        """Make a batch, with room for whole frames of up to these `samples` at 16 kHz, and for the end token."""
        layout, lengths = self._builder.layout, list(map(len, prompts))
        room = (self._builder.llm.max_positions or 2**31) - max(lengths) - 1
        limits = [min(layout.count_codes(count), room - room % layout.codebooks) + 1 for count in samples]
        rows = self._builder.batch([[prompt] for prompt in prompts], settings.changed(packing=False))
        return Questions(rows, lengths, limits, [layout.mark("end")])

    def speak(
        self, model: nn.Module, questions: Questions, prompts: Sequence[list[int]], sampling: Sampling
    ) -> list[Spoken]:
        layout, spoken = self._builder.layout, []
        generated = model(questions._replace(sampler=Sampler(layout, prompts, sampling))).tolist()
        for row, limit in zip(generated, questions.limits, strict=True):
            complete = (end := layout.mark("end")) in row[:limit]
            spoken.append(Spoken(layout.codes(row[: row.index(end) if complete else limit - 1]), complete))
        return spoken

    @cached_property
    def _codec(self) -> nn.Module:
        return self._builder.codec.load(torch.device("cpu"))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._builder.codec.decode(self._codec, torch.from_numpy(codes).long()).numpy()


class _SampleBatch(NamedTuple):
    questions: Questions
    prompts: list[list[int]]
    examples: list[Example]
    targets: list[np.ndarray]

    def to(self, device: torch.device) -> "_SampleBatch":
        return self._replace(questions=send(self.questions, device))


class SampleGenerator:
    """The codec LM's `Predictor`. It speaks the texts of `eval.samples` rows, and scores nothing."""

    def __init__(self, builder: CodecLmBuilder, cache: FrontEndCache, stage: Stage) -> None:
        self._builder, self._cache, self._voice, self._seed = builder, cache, Voice(builder), stage.seed
        self._max_samples = round(stage.data.max_seconds * SAMPLE_RATE)
        self.max_rows = stage.eval.samples

    def _limit(self, samples: int) -> int:
        """A model that has not yet learnt to stop would otherwise go on for all of `data.max_seconds`."""
        return min(self._max_samples, 2 * samples + SAMPLE_RATE)

    def longest(self, sizes: Sizes) -> Sizes:
        return self._limit(sizes[0]), sizes[1]

    def passes(self, sizes: Sizes) -> int:
        return self._builder.layout.count_codes(sizes[0])

    def largest_pass(self, model: nn.Module, batch: AudioTextBatch) -> object:
        assert isinstance(model, CausalLm)
        return model.fill_kv_cache(batch)

    def collate(self, examples: Sequence[Example], settings: Settings) -> _SampleBatch:
        prompts = [example["pieces"][0] for example in examples]
        questions = self._voice.questions(prompts, [self._limit(it["samples"]) for it in examples], settings)
        targets = [self._cache.output(clips_of(example)[0], settings).numpy() for example in examples]
        return _SampleBatch(questions, prompts, list(examples), targets)

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> _SampleBatch:
        prompts = [self._builder.layout.prompt([], [])] * count
        return _SampleBatch(self._voice.questions(prompts, [1] * count, settings), prompts, [], [])

    def records(self, model: nn.Module, batch: _SampleBatch) -> list[tuple[Example, dict[str, Any]]]:
        spoken = self._voice.speak(model, batch.questions, batch.prompts, Sampling(self._seed))
        return [(it[0], self._record(*it)) for it in zip(batch.examples, batch.targets, spoken, strict=False)]

    def _record(self, example: Example, target: np.ndarray, spoken: Spoken) -> dict[str, Any]:
        vocabulary, rate = self._builder.vocabulary, self._builder.codec.sample_rate
        return {
            "file": example["file"],
            "row": example["row"],
            "reference": example["reference"],
            "voice": self._builder.tokenizer.stock.decode(vocabulary.speaker_in(example["pieces"][0])).strip(),
            "complete": spoken.complete,
            "generated_flac": flac_base64(self._voice.decode(spoken.codes), rate),
            "target_flac": flac_base64(self._voice.decode(target), rate),
        }

    def scorer(self) -> None:
        return None
