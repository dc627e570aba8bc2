"""A Transformer transducer over words, which never stores the full batch x frames x labels x words tensor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jiwer
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import WhisperFeatureExtractor

import lowres

BLANK = 0
MELS, STACK = 80, 4
SAMPLES_A_FRAME = 160 * STACK


def alignments_loss(blank: Tensor, emit: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """The negative log-likelihood, summed over all alignments. Both scores are (batch, frames, labels + 1)."""
    # A column of the lattice is one cumulative sum. Large terms cancel in it, so it needs fp64.
    blank, emit = blank.double(), emit.double()
    waited = (blank.cumsum(1) - blank).unbind(2)
    columns = [waited[0]]
    for wait, label in zip(waited[1:], emit.unbind(2), strict=False):
        columns.append(wait + (columns[-1] + label - wait).logcumsumexp(1))
    rows = torch.arange(len(frames), device=frames.device)
    return -(torch.stack(columns, 2) + blank)[rows, frames - 1, lengths].sum().float()


class Decoder(nn.Module):
    gather_whole = True  # for ZeRO-3: the number of submodule calls depends on the clip's length

    def __init__(self, words: int, width: int, piece_frames: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words + 1, width)
        self.predictor = nn.LSTM(width, width, batch_first=True)
        self.joint = nn.Sequential(nn.Tanh(), nn.Linear(width, words + 1))
        self.piece_frames = piece_frames

    def forward(self, heard: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the blank and next-label log-probabilities at each lattice point. Without labels, decode greedily."""
        if labels is None:
            return self._greedy(heard)
        predicted = self.predictor(self.embedding(nn.functional.pad(labels, (1, 0), value=BLANK)))[0]
        following = nn.functional.pad(labels, (0, 1), value=BLANK)
        wanted = torch.stack([torch.full_like(following, BLANK), following], -1)
        pieces = heard.split(self.piece_frames, 1)
        return torch.cat([checkpoint(self._piece, it, predicted, wanted, use_reentrant=False) for it in pieces], 1)

    def _piece(self, heard: Tensor, predicted: Tensor, wanted: Tensor) -> Tensor:
        scores = self.joint(heard[:, :, None] + predicted[:, None]).log_softmax(-1, dtype=torch.float32)
        return scores.gather(-1, wanted[:, None].expand(-1, heard.shape[1], -1, -1))

    def _greedy(self, heard: Tensor) -> Tensor:
        predicted, state = self.predictor(self.embedding(heard.new_full((len(heard), 1), BLANK, dtype=torch.long)))
        words = []
        for frame in heard.split(1, 1):
            words.append(word := self.joint(frame + predicted).argmax(-1))
            after, moved = self.predictor(self.embedding(word), state)
            said = word != BLANK
            predicted = after.where(said[:, None], predicted)
            state = tuple(new.where(said[None], old) for new, old in zip(moved, state, strict=True))
        return torch.cat(words, 1)


class Network(nn.Module):
    def __init__(self, decoder: Decoder, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.input = nn.Linear(STACK * MELS, width)
        self.position = nn.Conv1d(width, width, 15, padding="same", groups=width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, max(1, width // 64), 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.decoder = decoder

    def encode(self, features: Tensor, frames: Tensor) -> Tensor:
        padding = torch.arange(features.shape[1], device=frames.device) >= frames[:, None]
        hidden = self.input(features).masked_fill(padding[..., None], 0)
        hidden = hidden + self.position(hidden.mT).mT
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=padding)
        return self.output(hidden)


class Transducer(lowres.Task):
    def __init__(
        self,
        words: Path | list[str],
        width: int = 128,
        layers: int = 2,
        dropout: float = 0.1,
        max_labels: int = 100,
        piece_frames: int = 8,
    ) -> None:
        self.words = words.read_text(encoding="utf-8-sig").split() if isinstance(words, Path) else words
        self.numbers = {word: number for number, word in enumerate(self.words, BLANK + 1)}
        self.width, self.depth, self.dropout = width, layers, dropout
        self.max_labels, self.piece_frames = max_labels, piece_frames
        self.log_mel = WhisperFeatureExtractor(feature_size=MELS)

    def build(self) -> nn.Module:
        return Network(Decoder(len(self.words), self.width, self.piece_frames), self.width, self.depth, self.dropout)

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        words = example["text"].split()
        if unknown := [word for word in words if word not in self.numbers]:
            raise lowres.BadRowError(f"`{unknown[0]}` is not in `task_args.words`")
        if len(words) > self.max_labels:
            raise lowres.BadRowError(f"it has {len(words)} words, and `task_args.max_labels` is {self.max_labels}")
        if example["samples"] < SAMPLES_A_FRAME:
            raise lowres.BadRowError("the clip is shorter than a frame, 40 ms")
        return example["samples"], len(words)

    def largest(self, samples: int) -> tuple[int, ...]:
        return samples, self.max_labels

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return len(example["text"].split())

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        features = []
        for example in examples:
            whole_frames = example["audio"][: len(example["audio"]) // SAMPLES_A_FRAME * SAMPLES_A_FRAME]
            mel = self.log_mel(whole_frames, sampling_rate=16_000, padding="longest", truncation=False)
            features.append(torch.tensor(mel.input_features[0]).T.reshape(-1, STACK * MELS))
        labels = [torch.tensor([self.numbers[word] for word in example["text"].split()]) for example in examples]
        return self.padded(features, labels)

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Tensor]:
        features = torch.zeros(sizes[0] // SAMPLES_A_FRAME, STACK * MELS)
        return self.padded([features] * count, [torch.ones(sizes[1], dtype=torch.long)] * count)

    def padded(self, features: list[Tensor], labels: list[Tensor]) -> dict[str, Tensor]:
        return {
            "features": pad_sequence(features, batch_first=True),
            "frames": torch.tensor(list(map(len, features))),
            "labels": pad_sequence(labels, batch_first=True),
            "lengths": torch.tensor(list(map(len, labels))),
        }

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        blank, emit = model.decoder(model.encode(batch["features"], batch["frames"]), batch["labels"]).unbind(-1)
        return alignments_loss(blank, emit, batch["frames"], batch["lengths"])

    def metrics(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
        def texts(rows: Tensor, lengths: Tensor) -> list[str]:
            pairs = zip(rows.tolist(), lengths.tolist(), strict=True)
            return [" ".join(self.words[it - 1] for it in row[:length] if it != BLANK) for row, length in pairs]

        said = model.decoder(model.encode(batch["features"], batch["frames"]))
        words = jiwer.process_words(texts(batch["labels"], batch["lengths"]), texts(said, batch["frames"]))
        return {"wer": (words.substitutions + words.deletions + words.insertions, batch["lengths"].sum())}
