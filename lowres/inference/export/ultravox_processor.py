"""The processor that vLLM's UltravoxModel asks a model's folder for. It prepares audio as lowres did in training.

An export holds a copy of this file, so it imports nothing from lowres.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, BatchFeature, ProcessorMixin, WhisperFeatureExtractor


class UltravoxProcessor(ProcessorMixin):
    def __init__(
        self, feature_extractor: Any, tokenizer: Any, stack: int, mel_floor: float | None, audio_token: str
    ) -> None:
        """With a `mel_floor`, audio has llama.cpp's whole windows. Without one, each clip keeps its own length."""
        super().__init__(feature_extractor, tokenizer)
        self.stack, self.mel_floor, self.audio_token = stack, mel_floor, audio_token

    @classmethod
    def from_pretrained(cls, name: Any, revision: str | None = None, **_: Any) -> Any:  # type: ignore[override]
        values = cls.get_processor_dict(name, revision=revision)[0]
        extractor = WhisperFeatureExtractor(**values["features"])
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
        return cls(extractor, tokenizer, values["stack"], values["mel_floor"], values["audio_token"])

    @property
    def audio_processor(self) -> Any:
        return self.feature_extractor

    def __call__(self, text: str, audios: Any = (), **_: Any) -> BatchFeature:
        """Return each clip's windows of features, and the text's ids with as many audio tokens as they give."""
        tokenizer = self.tokenizer
        clips = [self._mels(np.asarray(wave)).split(self.audio_processor.nb_max_frames, dim=1) for wave in audios]
        counts = [[-(-window.shape[1] // (2 * self.stack)) for window in clip] for clip in clips]
        first, *rest = text.split(self.audio_token)
        text = first + "".join(self.audio_token * sum(count) + after for count, after in zip(counts, rest, strict=True))
        values = dict(tokenizer([text], add_special_tokens=False, return_tensors="pt"))
        if windows := [window for clip in clips for window in clip]:
            values["audio_values"] = pad_sequence([window.T for window in windows], batch_first=True).mT
            values["audio_lens"] = torch.tensor([window.shape[1] for window in windows])
            values["audio_token_len"] = torch.tensor([it for count in counts for it in count])
            values["audio_num_chunks"] = torch.tensor([len(clip) for clip in clips])
        return BatchFeature(values)

    def _mels(self, wave: np.ndarray) -> Tensor:
        extractor = self.audio_processor
        window, frame = extractor.n_samples, 2 * extractor.hop_length
        if self.mel_floor is None:
            length = max(1, -(-len(wave) // frame)) * frame
        else:
            length = max(2, len(wave) // window + 1) * window
        mels = extractor(wave, sampling_rate=extractor.sampling_rate, max_length=length, return_tensors="pt")
        return mels.input_features[0] if self.mel_floor is None else mels.input_features[0].clamp(min=self.mel_floor)
