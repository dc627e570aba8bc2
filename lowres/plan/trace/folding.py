"""Speed up a trace by folding: in a long run of identical layers, keep only three.

Memory changes by the same amount in each layer of such a run, so its peak is in the first or the last. The middle
layer represents all the layers between them: what it leaves allocated is multiplied by their number.
"""

import itertools
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from lowres.device.allocations import Allocation
from lowres.engines.base import VARIANT
from lowres.plan.trace.fake_tensor import Tracer

_KEPT = 3


@dataclass(frozen=True)
class Fold:
    middle: nn.Module
    last: nn.Module
    repeats: int


def fold_layers(model: nn.Module) -> list[Fold]:
    """Remove all but three layers from each run of identical layers, in place, and return the folds."""
    folds = []
    for child in model.children():
        if not isinstance(child, nn.ModuleList):
            folds += fold_layers(child)
            continue
        runs = [list(run) for _, run in itertools.groupby(child, _layer_signature)]
        folds += [Fold(run[1], run[-1], len(run) - 2) for run in runs if len(run) > _KEPT]
        del child[:]
        child.extend(layer for run in runs for layer in ([*run[:2], run[-1]] if len(run) > _KEPT else run))
    return folds


def _layer_signature(layer: nn.Module) -> Any:
    if any(getattr(module, "stride", 1) not in (1, (1,), (1, 1)) for module in layer.modules()):
        return layer  # it shortens its input, so the next layer uses less memory
    parameters = [(name, value.shape, value.requires_grad) for name, value in layer.named_parameters()]
    # Sliding-window and full attention have the same weights, and different masks.
    windows = [getattr(module, "sliding_window", None) for module in layer.modules()]
    flags = [getattr(layer, flag, False) for flag in ("gradient_checkpointing", VARIANT)]
    return type(layer), parameters, windows, flags


def unfolded(folds: list[Fold], tracer: Tracer) -> ExitStack:
    """Return a context in which the folded model's forward pass is counted as if it had all its layers."""
    hooks = ExitStack()
    for fold in folds:
        counter = _Counter(fold.repeats, tracer)
        hooks.enter_context(fold.middle.register_forward_pre_hook(counter.enter_middle))
        hooks.enter_context(fold.middle.register_forward_hook(counter.leave_middle))
        hooks.enter_context(fold.last.register_forward_hook(counter.leave_last))
    return hooks


class _Counter:
    """Forward hooks that count the middle layer's operations and surviving allocations `repeats` times."""

    def __init__(self, repeats: int, tracer: Tracer) -> None:
        self._repeats = repeats
        self._tracer = tracer
        self._blocks: list[weakref.ref[Allocation]] = []
        self._earlier_peak = 0

    def enter_middle(self, *_: Any) -> None:
        self._tracer.new_blocks = self._blocks = []
        self._tracer.repeats = self._repeats

    def leave_middle(self, *_: Any) -> None:
        allocations = self._tracer.allocations
        self._tracer.new_blocks = None
        self._tracer.repeats = 1
        self._earlier_peak, allocations.peak = allocations.peak, allocations.live

    def leave_last(self, *_: Any) -> None:
        # Wait for the next operation: the caller still holds this layer's input, which it is about to drop.
        self._tracer.before_next_operation = self._multiply

    def _multiply(self) -> None:
        allocations = self._tracer.allocations
        last_layers_peak, live = allocations.peak, allocations.live
        for reference in self._blocks:
            if block := reference():
                block.resize(block.size * self._repeats)
        allocations.peak = max(self._earlier_peak, last_layers_peak + allocations.live - live)
