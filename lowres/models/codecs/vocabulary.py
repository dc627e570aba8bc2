"""The tokens that a codec adds to an LLM's vocabulary. Imports no torch, so that a data check does not need it.

A row is `[BOS] <|speaker|> name <|text|> text <|audio|>`, and then its targets: each frame's codes in the order of
the codebooks, and `<|end|>`. The new tokens come after the LLM's own: the marks, and then one codebook after another.
"""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from lowres.config.schema import Schema
from lowres.data.audio import samples_at

MARKS = ("speaker", "text", "audio", "end")


class CodecVocabulary(Schema):
    first: int  # the id of the first new token
    bos: list[int]  # what the tokenizer puts before any text
    codebooks: int
    codebook_size: int
    sample_rate: int
    frame_samples: int

    @property
    def ids(self) -> range:
        return range(self.first, self.first_code(self.codebooks))

    def mark(self, name: str) -> int:
        return self.first + MARKS.index(name)

    def first_code(self, codebook: int) -> int:
        return self.first + len(MARKS) + codebook * self.codebook_size

    @property
    def opening(self) -> list[int]:
        """The tokens that every row begins with."""
        return [*self.bos, self.mark("speaker")]

    def prompt(self, speaker: list[int], text: list[int]) -> list[int]:
        return [*self.opening, *speaker, self.mark("text"), *text, self.mark("audio")]

    def speaker_in(self, prompt: list[int]) -> list[int]:
        return prompt[len(self.opening) : prompt.index(self.mark("text"))]

    def count_codes(self, samples: int) -> int:
        """Count the tokens of a clip of this many samples at 16 kHz."""
        return -(-samples_at(samples, self.sample_rate) // self.frame_samples) * self.codebooks

    def tokens(self, codes: np.ndarray) -> list[int]:
        """Flatten (frames, codebooks) codes into token ids."""
        return (codes + self._offsets).flatten().tolist()

    def codes(self, tokens: list[int]) -> np.ndarray:
        return np.array(tokens).reshape(-1, self.codebooks) - self._offsets

    @property
    def _offsets(self) -> np.ndarray:
        return np.array([self.first_code(codebook) for codebook in range(self.codebooks)])

    def spell(self, ids: list[int], text_of: Callable[[list[int]], str]) -> str:
        """Spell out text and marks."""
        runs = ((is_mark, list(run)) for is_mark, run in groupby(ids, self.first.__le__))
        return "".join(
            "".join(f"<|{MARKS[it - self.first]}|>" for it in run) if is_mark else text_of(run) for is_mark, run in runs
        )
