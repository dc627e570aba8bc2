"""Fine-tune a CTC model of the wav2vec 2.0 kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import jiwer
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCTC, AutoProcessor

import lowres


class ClipByClip(nn.Module):
    """Runs the frozen convolutions one clip at a time, since their group norm would include a batch's padding."""

    gather_whole = True

    def __init__(self, convolutions: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(*convolutions.conv_layers).requires_grad_(False)

    def forward(self, waves: Sequence[Tensor]) -> Tensor:
        return pad_sequence([self.layers(wave[None, None])[0].T for wave in waves], batch_first=True)


class Ctc(lowres.Task):
    def __init__(self, pretrained: str = "facebook/wav2vec2-base-960h", max_labels: int = 1000) -> None:
        self.pretrained, self.max_labels = pretrained, max_labels
        # ZeRO's ranks must run the same layers, and SpecAugment's masks would depend on the batch.
        self.config = AutoConfig.from_pretrained(pretrained, layerdrop=0.0, mask_time_prob=0.0, mask_feature_prob=0.0)
        self.processor = AutoProcessor.from_pretrained(pretrained)
        letters = "".join(token for token in self.processor.tokenizer.get_vocab() if len(token) == 1)
        self.in_case = str.upper if letters.isupper() else str.lower if letters.islower() else str

    def build(self) -> nn.Module:
        if torch.get_default_device().type == "meta":
            model = AutoModelForCTC.from_config(self.config, dtype=torch.float32)
        else:
            model = AutoModelForCTC.from_pretrained(
                self.pretrained, config=self.config, dtype=torch.float32, use_kernels=False
            )
        model.base_model.feature_extractor = ClipByClip(model.base_model.feature_extractor)
        return model

    def frames(self, samples: int) -> int:
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            samples = (samples - kernel) // stride + 1
        return samples

    def text(self, example: Mapping[str, Any]) -> str:
        return self.in_case(" ".join(example["text"].split()))

    def labels(self, example: Mapping[str, Any]) -> list[int]:
        tokenizer = self.processor.tokenizer
        characters = list(self.text(example).replace(" ", tokenizer.word_delimiter_token))
        labels = tokenizer.convert_tokens_to_ids(characters)
        if tokenizer.unk_token_id in labels:
            raise lowres.BadRowError(f"the model has no label for `{characters[labels.index(tokenizer.unk_token_id)]}`")
        return labels

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        labels, frames = self.labels(example), self.frames(example["samples"])
        if len(labels) > self.max_labels:
            raise lowres.BadRowError(f"it has {len(labels)} labels, and `task_args.max_labels` is {self.max_labels}")
        # CTC needs a blank frame between repeated labels.
        if frames < len(labels) + sum(label == labels[at] for at, label in enumerate(labels[1:])):
            raise lowres.BadRowError("the clip is too short for its text")
        return example["samples"], len(labels)

    def largest(self, samples: int) -> tuple[int, ...]:
        return samples, min(self.max_labels, self.frames(samples))

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return len(self.labels(example))

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        extract = self.processor.feature_extractor
        return {
            "waves": [
                extract(it["audio"], sampling_rate=16_000, return_tensors="pt").input_values[0] for it in examples
            ],
            "labels": [torch.tensor(self.labels(example)) for example in examples],
            "texts": [self.text(example) for example in examples],
        }

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Any]:
        samples, length = sizes
        labels = (
            self.config.pad_token_id + 1 + torch.arange(min(length, self.frames(samples))) % 2
        ) % self.config.vocab_size
        return {"waves": list(torch.randn(count, samples)), "labels": [labels] * count, "texts": ["A"] * count}

    def listen(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor, list[int]]:
        """Return the summed loss, each frame's log-probabilities, and each clip's number of frames."""
        base, labels = model.base_model, batch["labels"]
        frames = [self.frames(len(wave)) for wave in batch["waves"]]
        hidden = base.feature_projection(base.feature_extractor(batch["waves"]))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        heard = pad_sequence([hidden.new_ones(count, dtype=torch.bool) for count in frames], batch_first=True)
        hidden = base.encoder(hidden, attention_mask=heard).last_hidden_state
        scores = model.lm_head(model.dropout(hidden)).float().log_softmax(-1)
        lengths, blank = list(map(len, labels)), self.config.pad_token_id
        loss = nn.functional.ctc_loss(scores.transpose(0, 1), torch.cat(labels), frames, lengths, blank, "sum")  # type: ignore[arg-type]
        return loss, scores, frames

    def loss(self, model: Any, batch: dict[str, Any]) -> Tensor:
        return self.listen(model, batch)[0]

    def metrics(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        loss, scores, frames = self.listen(model, batch)
        paths = [path[:count] for path, count in zip(scores.argmax(-1).tolist(), frames, strict=True)]
        words = jiwer.process_words(batch["texts"], [self.in_case(it) for it in self.processor.batch_decode(paths)])
        missed = words.substitutions + words.deletions
        return {"loss": (loss, sum(map(len, batch["labels"]))), "wer": (missed + words.insertions, missed + words.hits)}
