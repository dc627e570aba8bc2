"""`lowres.Task` and `lowres.FrontEnd`, the base classes of what users write. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lowres.errors import LowresError

if TYPE_CHECKING:
    from torch import Tensor, nn


class FrontEnd(ABC):
    """A frozen module that turns a clip into features. lowres runs it once for each clip, and caches the result."""

    sample_rate: int = 16_000

    @abstractmethod
    def build(self) -> "nn.Module":
        """Build the module, which maps one clip's (samples,) to (frames, width). Load weights here, and only here."""

    @abstractmethod
    def shape(self, samples: int) -> tuple[int, int]:
        """Return the frames and the width of the features of a clip with this many samples at `sample_rate`."""


class Task(ABC):
    """What to train, and on what. The stage's `task_args` go to the constructor.

    An example is a dict. By default it is a row of a manifest, with `text`, `prompt`, `path` and `samples` (at 16 kHz).
    Each also has its `file` and `row`. In `collate` it has `audio`, as mono floats, and a `seed` that depends only on
    the stage's seed, the example and the step. With a front end it has `frames`, and `features` in place of `audio`.
    """

    # The metrics for which `eval.best` looks for the highest value.
    higher_is_better: ClassVar[tuple[str, ...]] = ()
    # The values of `lowres export --format` that `export` takes.
    export_formats: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self) -> "nn.Module":
        """Build the model in fp32, with `requires_grad` on what learns. For planning, the default device is `meta`."""

    @abstractmethod
    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        """Return the lengths that decide the example's memory, most important first. Raise BadRowError to reject it."""

    @abstractmethod
    def collate(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        """Make a batch of CPU tensors, in any nesting of dicts, lists, tuples and dataclasses. It runs in a thread."""

    @abstractmethod
    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> Any:
        """Make a batch as `collate` would for `count` examples of these sizes, with a finite loss. Read no data."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> "Tensor":
        """Return the loss, summed over the batch's targets, not averaged."""

    def count_targets(self, example: Mapping[str, Any]) -> int:
        """Count the terms that the example adds to the loss. A step's loss is divided by the sum of these counts."""
        return 1

    def metrics(self, model: Any, batch: Any) -> Mapping[str, tuple["Tensor | float", "Tensor | float"]]:
        """Return a total and a count for each metric. Both are summed over `data.eval`, and then divided."""
        return {}

    def examples(self, path: Path) -> Iterable[Mapping[str, Any]]:
        """Yield a small dict of numbers and text for each example of a file or folder that is not a manifest.

        If its `audio` is a `Path`, that file is the example's clip, or the part of it that `offset` and `duration`
        give in seconds.
        """
        raise NotImplementedError

    def frozen_front_end(self) -> FrontEnd | None:
        """Return the front end that every clip goes through, if there is one."""
        return None

    def generate(self, model: Any, example: Mapping[str, Any]) -> Any:
        """Return text, a score, or sound as `(samples, sample_rate)`, for one example like those of `collate`."""
        raise NotImplementedError

    def export(self, model: Any, folder: Path, format: str) -> None:
        """Write the trained model into an empty folder, in one of `export_formats`."""
        raise NotImplementedError

    def largest(self, samples: int) -> tuple[int, ...]:
        """Return the sizes of the largest example, if a clip has at most this many samples. Only for --no-data."""
        raise NotImplementedError

    def layers(self, model: Any) -> "Sequence[nn.Module]":
        """Return the layers that gradient checkpointing may recompute. Each must be in a ModuleList or Sequential."""
        from torch import nn
        from transformers.modeling_layers import GradientCheckpointingLayer

        kinds = GradientCheckpointingLayer, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        return [
            layer
            for stack in stacks
            for layer in stack
            if isinstance(layer, kinds) and any(parameter.requires_grad for parameter in layer.parameters())
        ]


def defines(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def front_end_of(task: Task) -> FrontEnd | None:
    front_end = task.frozen_front_end()
    if not isinstance(front_end, FrontEnd | None):
        problem = f"`frozen_front_end` gave a {type(front_end).__name__}"
        raise LowresError(problem, key="task", fix="return an instance of a subclass of lowres.FrontEnd")
    if front_end and not (isinstance(rate := front_end.sample_rate, int) and rate > 0):
        raise LowresError(f"the front end's `sample_rate` is {rate!r}", key="task", fix="give a whole number of Hz")
    return front_end


def shape_of(front_end: FrontEnd, samples: int) -> tuple[int, int]:
    shape = front_end.shape(samples)
    if not (isinstance(shape, tuple | list) and len(shape) == 2 and all(hasattr(it, "__index__") for it in shape)):
        problem = f"the front end's `shape` gave {shape!r}"
        raise LowresError(problem, key="task", fix="return two whole numbers: the frames and the width")
    return int(shape[0]), int(shape[1])
