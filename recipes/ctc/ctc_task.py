"""Fine-tune a CTC model of the wav2vec 2.0 kind."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unicodedata import normalize

import jiwer
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModelForCTC,
    AutoProcessor,
    Wav2Vec2CTCTokenizer,
    Wav2Vec2Processor,
)
from transformers.utils import cached_file

import lowres

DOTTED_I, DOTLESS_I = "\u0130", "\u0131"


class ClipByClip(nn.Module):
    """Runs the frozen convolutions one clip at a time, since their group norm would include a batch's padding."""

    gather_whole = True

    def __init__(self, convolutions: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(*convolutions.conv_layers).requires_grad_(False)

    def forward(self, waves: Sequence[Tensor]) -> Tensor:
        return pad_sequence([self.layers(wave[None, None])[0].T for wave in waves], batch_first=True)


def has_vocabulary(pretrained: str) -> bool:
    try:
        return cached_file(pretrained, "vocab.json") is not None
    except OSError:
        return False


def new_processor(pretrained: str, letters: list[str]) -> Any:
    with TemporaryDirectory() as folder:
        vocabulary = Path(folder, "vocab.json")
        vocabulary.write_text(json.dumps({token: at for at, token in enumerate(["<pad>", "<unk>", "|", *letters])}))
        tokenizer = Wav2Vec2CTCTokenizer(
            str(vocabulary), bos_token=None, eos_token=None, clean_up_tokenization_spaces=False
        )
    return Wav2Vec2Processor(AutoFeatureExtractor.from_pretrained(pretrained), tokenizer)


class Ctc(lowres.Task):
    export_formats = ("transformers",)

    def __init__(
        self,
        pretrained: str = "facebook/wav2vec2-base-960h",
        max_labels: int = 1000,
        alphabet: str | None = None,
        head_only: bool = False,
    ) -> None:
        self.pretrained, self.max_labels, self.head_only = pretrained, max_labels, head_only
        # ZeRO's ranks must run the same layers, and SpecAugment's masks would depend on the batch.
        self.config = AutoConfig.from_pretrained(pretrained, layerdrop=0.0, mask_time_prob=0.0, mask_feature_prob=0.0)
        self.is_new = alphabet is not None or not has_vocabulary(pretrained)
        if self.is_new:
            # Sorted, so that a later stage gives each letter the same label, however it lists them.
            letters = sorted({it for it in normalize("NFC", alphabet or "") if it != "|" and not it.isspace()})
            self.processor = new_processor(pretrained, letters)
            size = len(self.processor.tokenizer)
            self.config.update({"vocab_size": size, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None})
        else:
            self.processor = AutoProcessor.from_pretrained(pretrained)
            letters = [token for token in self.processor.tokenizer.get_vocab() if len(token) == 1]
        tokenizer, self.letters = self.processor.tokenizer, "".join(letters)
        self.ids = dict(zip(letters, tokenizer.convert_tokens_to_ids(letters), strict=True))
        self.ids[" "] = tokenizer.word_delimiter_token_id
        self.seen: set[str] = set()

    def build(self) -> nn.Module:
        if torch.get_default_device().type == "meta":
            model = AutoModelForCTC.from_config(self.config, dtype=torch.float32)
        else:
            model = AutoModelForCTC.from_pretrained(
                self.pretrained,
                config=self.config,
                dtype=torch.float32,
                use_kernels=False,
                ignore_mismatched_sizes=self.is_new,
            )
        if self.is_new:  # an old head of the same size would have been loaded
            model.lm_head = nn.Linear(model.lm_head.in_features, self.config.vocab_size)
        if self.head_only:
            model.base_model.requires_grad_(False)
        model.base_model.feature_extractor = ClipByClip(model.base_model.feature_extractor)
        return model

    def frames(self, samples: int) -> int:
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            samples = (samples - kernel) // stride + 1
        return samples

    def in_case(self, text: str) -> str:
        """Convert text to the alphabet's case, if it has only one."""
        if self.is_new:
            # Turkish pairs I with a dotless i, and a dotted I with i; `str.lower` and `str.upper` do not.
            text = normalize("NFC", text)
            if self.letters.islower() or not self.letters:
                text = text.replace(DOTTED_I, "i").replace("I", DOTLESS_I if DOTLESS_I in self.ids else "i").lower()
            elif self.letters.isupper():
                text = text.replace("i", DOTTED_I if DOTTED_I in self.ids else "I").upper()
            return normalize("NFC", text)
        return text.upper() if self.letters.isupper() else text.lower() if self.letters.islower() else text

    def text(self, example: Mapping[str, Any]) -> str:
        return self.in_case(" ".join(example["text"].split()))

    def labels(self, example: Mapping[str, Any]) -> list[int]:
        text = self.text(example)
        if self.is_new and "|" in text:  # a saved tokenizer always reads it as a space
            raise lowres.BadRowError("`|` is the label of a space; write another character in its place")
        if not self.letters:  # every row passes, so that `require_alphabet` can list their characters
            self.seen.update(text)
            return [0]
        if missing := [f"`{it}` (U+{ord(it):04X})" for it in dict.fromkeys(text) if it not in self.ids]:
            advice = 'to list the data\'s characters, set `task_args.alphabet: ""`'
            raise lowres.BadRowError(f"the model has no label for {', '.join(missing)}; {advice}")
        return [self.ids[character] for character in text]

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

    def require_alphabet(self) -> None:
        if not self.letters:
            # The spaces keep a combining mark from joining the letter before it.
            found = json.dumps(" ".join(sorted(self.seen - {" "})), ensure_ascii=False)
            fix = f"for the data's characters in lower case, set `task_args.alphabet: {found}`"
            raise lowres.LowresError(
                "the model needs an alphabet",
                key="task_args.alphabet",
                fix=fix if self.seen else "run `lowres launch --dry-run` with the data, to list its characters",
            )

    def wave(self, example: Mapping[str, Any]) -> Tensor:
        extract = self.processor.feature_extractor
        return extract(example["audio"], sampling_rate=16_000, return_tensors="pt").input_values[0]

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        self.require_alphabet()
        return {
            "waves": [self.wave(example) for example in examples],
            "labels": [torch.tensor(self.labels(example)) for example in examples],
            "texts": [self.text(example) for example in examples],
        }

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Any]:
        self.require_alphabet()
        samples, length = sizes
        labels = (
            self.config.pad_token_id + 1 + torch.arange(min(length, self.frames(samples))) % 2
        ) % self.config.vocab_size
        return {"waves": list(torch.randn(count, samples)), "labels": [labels] * count, "texts": ["A"] * count}

    def scores(self, model: Any, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        """Return each frame's log-probabilities, and each clip's number of frames."""
        base, frames = model.base_model, [self.frames(len(wave)) for wave in waves]
        hidden = base.feature_projection(base.feature_extractor(waves))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        heard = pad_sequence([hidden.new_ones(count, dtype=torch.bool) for count in frames], batch_first=True)
        hidden = base.encoder(hidden, attention_mask=heard).last_hidden_state
        return model.lm_head(model.dropout(hidden)).float().log_softmax(-1), frames

    def listen(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor, list[int]]:
        """Return the summed loss, and the result of `scores`."""
        (scores, frames), labels = self.scores(model, batch["waves"]), batch["labels"]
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

    def generate(self, model: Any, example: Mapping[str, Any]) -> str:
        if self.frames(example["samples"]) < 1:
            raise lowres.BadRowError("the clip is shorter than one frame of the model")
        scores, _ = self.scores(model, [self.wave(example).to(model.lm_head.weight.device)])
        return self.processor.decode(scores[0].argmax(-1).tolist())

    def export(self, model: Any, folder: Path, format: str) -> None:
        own, stock = "feature_extractor.layers.", "feature_extractor.conv_layers."
        weights = {name.replace(own, stock): tensor for name, tensor in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=weights)
        self.processor.save_pretrained(folder)
