"""Sample a codec's tokens from an LLM, so that they always make whole frames."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from lowres.config.sampling import Sampling
from lowres.device.seeding import seed_from
from lowres.models.codecs.vocabulary import CodecVocabulary


class Sampler(LogitsProcessor):
    """Leaves one token to choose: a code of the codebook whose turn it is or, after a whole frame, the end.

    Each row draws on the CPU from a generator of its own, so its tokens do not depend on the batch or the device.
    """

    def __init__(self, vocabulary: CodecVocabulary, prompts: Sequence[list[int]], sampling: Sampling) -> None:
        self._vocabulary, self._sampling, self._drawn = vocabulary, sampling, 0
        self._generators = [torch.Generator().manual_seed(seed_from(sampling.seed, *prompt)) for prompt in prompts]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        vocabulary, (frame, codebook) = self._vocabulary, divmod(self._drawn, self._vocabulary.codebooks)
        self._drawn += 1
        valid = torch.arange(vocabulary.first_code(codebook), vocabulary.first_code(codebook + 1))
        if frame and not codebook:
            valid = torch.cat([valid, torch.tensor([vocabulary.mark("end")])])
        valid = valid.to(scores.device)
        logits = scores[:, valid]
        least = logits.topk(min(self._sampling.top_k, len(valid))).values[:, -1:]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        uniform = torch.stack([torch.rand(len(valid), generator=it) for it in self._generators]).clamp(min=1e-20)
        noise = -(-uniform.log()).log().to(scores.device) * self._sampling.temperature
        chosen = valid[(logits + noise).masked_fill(logits < least, -math.inf).argmax(1, keepdim=True)]
        return torch.full_like(scores, -math.inf).scatter(1, chosen, 0.0)
