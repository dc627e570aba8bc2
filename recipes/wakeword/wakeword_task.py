"""An LSTM that detects a wake word in openWakeWord's features, which are memory-mapped."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lowres

WINDOW, FEATURES = 16, 96
HOURS_A_FRAME = 0.08 / 3600


@cache
def mapped(file: str) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


class Detector(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, width, num_layers=2, batch_first=True)
        self.output = nn.Linear(width, 1)

    def forward(self, windows: Tensor) -> Tensor:
        return self.output(self.lstm(windows)[0][:, -1])[:, 0].float()


class WakeWord(lowres.Task):
    """An example is one clip of an (n, 16, 96) file, or `span` overlapping windows of a (frames, 96) stream."""

    higher_is_better = ("recall",)

    def __init__(
        self,
        positive: str = "positive*",
        width: int = 64,
        span: int = 64,
        negative_weight: float = 1.0,
        threshold: float = 0.5,
    ) -> None:
        self.positive, self.width, self.span = positive, width, span
        self.negative_weight, self.threshold = negative_weight, threshold

    def build(self) -> nn.Module:
        return Detector(self.width)

    def examples(self, path: Path) -> Iterator[dict[str, int]]:
        try:
            shape = mapped(str(path)).shape
        except ValueError as error:
            raise lowres.BadRowError(f"it is not a whole .npy file of numbers: {error}") from error
        if shape[1:] == (WINDOW, FEATURES):
            yield from ({"start": clip, "windows": 1} for clip in range(shape[0]))
        elif shape[1:] == (FEATURES,) and shape[0] >= WINDOW and not path.match(self.positive):
            windows = shape[0] - WINDOW + 1
            yield from ({"start": at, "windows": min(self.span, windows - at)} for at in range(0, windows, self.span))
        else:
            raise lowres.BadRowError(f"its shape is {shape}; clips are (n, 16, 96), and a negative stream (frames, 96)")

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        return (example["windows"],)

    def largest(self, samples: int) -> tuple[int, ...]:
        return (self.span,)

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return example["windows"]

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        pieces, positive, hours = [], [], []
        for example in examples:
            array, start, windows = mapped(example["file"]), example["start"], example["windows"]
            pieces.append(array[start] if array.ndim == 3 else array[start : start + windows + WINDOW - 1])
            positive += [Path(example["file"]).match(self.positive)] * windows
            hours += [HOURS_A_FRAME * (WINDOW if array.ndim == 3 else 1)] * windows
        return self.joined(pieces) | {"positive": torch.tensor(positive), "hours": torch.tensor(hours)}

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Tensor]:
        hours = torch.ones(count * sizes[0])
        return self.joined([np.zeros((sizes[0] + WINDOW - 1, FEATURES))] * count) | {
            "positive": hours < 0,
            "hours": hours,
        }

    def joined(self, pieces: list[np.ndarray]) -> dict[str, Tensor]:
        """Concatenate the pieces and list the window starts, so that each frame is copied to the device only once."""
        starts = np.concatenate([np.arange(len(piece)) <= len(piece) - WINDOW for piece in pieces]).nonzero()[0]
        return {"frames": torch.tensor(np.concatenate(pieces), dtype=torch.float32), "starts": torch.tensor(starts)}

    def listen(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and whether each window is accepted."""
        logits, positive = model(batch["frames"].unfold(0, WINDOW, 1).mT[batch["starts"]]), batch["positive"]
        weights = torch.where(positive, 1.0, self.negative_weight)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, positive.float(), weights, reduction="sum")
        return loss, logits.sigmoid() >= self.threshold

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return self.listen(model, batch)[0]

    def metrics(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
        (loss, accepted), positive = self.listen(model, batch), batch["positive"]
        return {
            "loss": (loss, len(positive)),
            "recall": ((accepted & positive).sum(), positive.sum()),
            "false_accepts_per_hour": ((accepted & ~positive).sum(), (batch["hours"] * ~positive).sum()),
        }
