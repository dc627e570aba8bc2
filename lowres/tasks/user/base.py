"""`lowres.Task`. Importing it imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor, nn


class Task(ABC):
    """What to train, and on what. The stage's `task_args` go to the constructor.

    An example is a dict. By default it is a row of a manifest, with `text`, `prompt`, `path` and `samples` (at 16 kHz).
    Each also has its `file` and `row`. In `collate` it has `audio`, as mono floats, and a `seed` that depends only on
    the stage's seed, the example and the step.
    """

    # The metrics for which `eval.best` looks for the highest value.
    higher_is_better: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self) -> "nn.Module":
        """The model in fp32, with `requires_grad` on what learns. For planning, the default device is `meta`."""

    @abstractmethod
    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        """The lengths that decide its memory, the weightiest first. Raise BadRowError if it cannot be used."""

    @abstractmethod
    def collate(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        """Tensors on the CPU, in any nest of dicts, lists, tuples and dataclasses. It runs in a thread."""

    @abstractmethod
    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> Any:
        """As `collate` would make it for `count` examples of these sizes, with a finite loss. It reads no data."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> "Tensor":
        """Summed over the batch's targets, not averaged."""

    def count_targets(self, example: Mapping[str, Any]) -> int:
        """The terms that it adds to the loss. A step's loss is divided by the count for all its examples."""
        return 1

    def metrics(self, model: Any, batch: Any) -> Mapping[str, tuple["Tensor | float", "Tensor | float"]]:
        """For each name, a total and a count. Both are added up over `data.eval`, and then divided."""
        return {}

    def examples(self, path: Path) -> Iterable[Mapping[str, Any]]:
        """For data that is not a manifest: a small dict of numbers and text for each example of one file."""
        raise NotImplementedError

    def largest(self, samples: int) -> tuple[int, ...]:
        """For --no-data: the sizes of the largest example, if a clip has at most this many samples."""
        raise NotImplementedError

    def layers(self, model: Any) -> "Sequence[nn.Module]":
        """Those that gradient checkpointing may recompute, each in a ModuleList or Sequential."""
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
