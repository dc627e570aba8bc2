"""`lowres.Task`, the base class of the tasks that users write. Imports no torch."""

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
        """Yield a small dict of numbers and text for each example of one file. Only for data that is not a manifest."""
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
