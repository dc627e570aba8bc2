"""Adapt a user's `lowres.Task` to the task protocol, which the planner and the training loop use."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.augmentation import Augmenter, epoch_of
from lowres.data.batching import Sizes
from lowres.data.checking import CheckedData
from lowres.data.examples import clips_of
from lowres.data.index import Example, Index
from lowres.data.speeds import with_speeds
from lowres.device.cuda import send
from lowres.device.seeding import seed_from
from lowres.errors import LowresError, suggest
from lowres.files.locations import shown
from lowres.tasks.front_end_cache import Wave
from lowres.tasks.protocol import MetricSum, TaskOptions
from lowres.tasks.user.base import defines, front_end_of
from lowres.tasks.user.data import IndexWriter, read_examples, user_example
from lowres.tasks.user.front_end import UserFrontEndCache
from lowres.tasks.user.loading import make_task
from lowres.tasks.user.model import Builder, Runner

_UNSUPPORTED = {
    "packing": "",
    "selective_checkpointing": "a task's layers are checkpointed whole or not at all",
    "layer_streaming": "a task's layers are not streamed, whatever the profile says",
    "quantization": "a task's model is not quantized, whatever the profile says",
}


class UserBatch(NamedTuple):
    data: Any
    targets: int

    def to(self, device: torch.device) -> "UserBatch":
        return send(self, device)


class UserTask:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._augmenter = stage, Augmenter(stage)
        self._task = make_task(stage)
        self._builder = Builder(self._task, stage.seed)
        self._indexes: list[Index] = []
        self._has_clips: bool | None = None  # a worker reads no data, and goes by the plan

    @property
    def options(self) -> TaskOptions:
        """They depend on the data that has been read, since only clips need the front end."""
        cacheable = self._has_clips and self._front_end and not self._stage.data.augment.uncacheable
        return TaskOptions(
            measurable=True,
            higher_is_better=tuple(self._task.higher_is_better),
            unsupported=_UNSUPPORTED | ({} if cacheable else {"encoder_cache": ""}),
            cache=self._cache,
            limits=self._limits,
            notes=self._notes,
        )

    def _cache(self, settings: Settings) -> UserFrontEndCache | None:
        return self._front_end if settings.encoder_cache and self._has_clips is not False else None

    @cached_property
    def _front_end(self) -> UserFrontEndCache | None:
        front_end = front_end_of(self._task)
        return UserFrontEndCache(front_end, self._stage.data.max_seconds, self._samples) if front_end else None

    def _samples(self, sizes: Sizes) -> int:
        """Return the length of the longest clip among the examples that are no larger, or else among all."""
        if not self._indexes:
            return round(self._stage.data.max_seconds * SAMPLE_RATE)
        samples = np.concatenate([index.column("samples") for index in self._indexes])
        no_larger = np.concatenate([(self.all_sizes(index) <= sizes).all(axis=1) for index in self._indexes])
        return int(samples[no_larger].max(initial=0) or samples.max())

    def read(self, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        data = read_examples(self._task, self._stage.data, split, earlier)
        if split == "train":  # the task's code may have changed since its sizes were cached
            data = with_speeds(data, IndexWriter(self._task).at_speed, reuse=False)
        self._indexes.append(data.index)
        self._has_clips = self._has_clips or bool(data.index.column("samples").any())
        return data

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        return self._builder.build(settings, device)

    def _notes(self, settings: Settings, _: object) -> Iterator[str]:
        if self._builder.reads_weights_to_plan:
            yield "the task's `build` does not run on the meta device, so its weights were loaded to plan it"
        if self._has_clips and self._front_end and not settings.encoder_cache:
            yield "without the cache, the front end runs on the CPU in every step; the predicted time leaves that out"

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        assert isinstance(model, Runner)
        return model.stored_tensors()

    def sizes(self, example: Example) -> Sizes:
        return tuple(example["sizes"])

    def all_sizes(self, index: Index) -> np.ndarray:
        pieces = [cells.flatten().to_numpy() for cells in index.cells("sizes", np.arange(len(index)))]
        return np.concatenate(pieces).reshape(len(index), -1)

    def possible_sizes(self) -> list[Sizes]:
        if not defines(self._task, "largest"):
            fix = "leave out --no-data, or give the task a method `largest`"
            raise LowresError("this task does not say how large an example can be", key="task", fix=fix)
        self._has_clips = True
        return [tuple(self._task.largest(round(self._stage.data.max_seconds * SAMPLE_RATE)))]

    def _limits(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """Give limits only if the first size is a clip's samples. Otherwise their effect on the rows is unknown."""
        in_samples = self._indexes and all(
            (self.all_sizes(index)[:, 0] == index.column("samples")).all() for index in self._indexes
        )
        return {"data.max_seconds": np.ceil(sizes[:, 0] / (SAMPLE_RATE // 100)) / 100} if in_samples else {}

    def describe(self, example: Example) -> str:
        facts = [*(shown(Path(clip.path)) for clip in clips_of(example)), f"sizes {self.sizes(example)}"]
        return f"{shown(Path(example['file']))}:{example['row']} ({', '.join(facts)})"

    def collate(self, examples: Sequence[Example], settings: Settings) -> UserBatch:
        given = [
            user_example(example)
            # Evaluation has no step, so it draws the same noise each time.
            | {"seed": seed_from(self._stage.seed, example.get("step", 0), example["position"])}
            | (self.heard(clips[0], epoch_of(examples), settings) if (clips := clips_of(example)) else {})
            for example in examples
        ]
        return UserBatch(self._task.collate(given), sum(example["targets"] for example in examples))

    def heard(self, clip: Clip, epoch: int | None, settings: Settings) -> dict[str, Any]:
        """Return the fields that a clip adds to its example."""
        if not (cache := self._front_end):
            return {"audio": self._augmenter.read(clip, epoch)}
        if settings.encoder_cache:
            features = cache.frames(clip)
        else:
            features = cache.computed(clip, Wave(self._augmenter.read(clip, epoch, cache.sample_rate), clip.path))
        return {"features": features, "frames": len(features)}

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> UserBatch:
        return UserBatch(self._task.dummy_batch(sizes, count), count)

    def loss(self, model: nn.Module, batch: UserBatch) -> Tensor:
        loss = model(self._task.loss, batch.data)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise LowresError(f"`loss` gave {found}", key="task", fix="return one tensor: the sum over the batch")
        return loss.reshape(()).float()

    def metrics(self, model: nn.Module, batch: UserBatch) -> dict[str, MetricSum]:
        reported = model(self._task.metrics, batch.data) if defines(self._task, "metrics") else {}
        if not isinstance(reported, Mapping) or not all(map(_is_pair, reported.values())):
            fix = 'return a dict like `{"accuracy": (right, len(labels))}`: a mean cannot be added up over batches'
            raise LowresError("`metrics` must give two numbers for each name, a total and a count", key="task", fix=fix)
        sums = {name: MetricSum(*pair) for name, pair in reported.items()}
        if (best := self._stage.eval.best) not in (names := ["loss", *sums]):
            fix = suggest(best, dict.fromkeys(names))
            raise LowresError(f"the task has no metric `{best}`", key="eval.best", fix=fix)
        return sums if "loss" in reported else {"loss": MetricSum(self.loss(model, batch), batch.targets)} | sums


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(np.ndim(part) == 0 for part in value)
