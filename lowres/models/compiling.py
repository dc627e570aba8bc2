"""torch.compile for the parts of an LLM's layers that work token by token: all but attention itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowres.device.torch_internals import in_dispatch_mode, independent_sizes
from lowres.models.checkpointing import transformer_layers, wrap_training_forward


def compile_layers(llm: nn.Module) -> None:
    """For training on packed rows, whose attention stays out of the graphs. All layers share the compiled code."""
    compiled = torch.compile(_call, dynamic=True)
    threads = torch.get_num_threads()

    def run(forward: Callable[..., Any], *args: Any) -> Any:
        if in_dispatch_mode():  # the CPU's memory meter, which must see each operation
            return forward(*args)
        # A GPU's backward pass has a thread of its own. Another number of threads there would compile all anew.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with independent_sizes():
            return compiled(forward, *args)

    # The last layer's MLP runs only at the targets, which would take graphs of its own.
    for layer in transformer_layers(llm)[:-1]:
        wrap_training_forward(layer, lambda forward: partial(run, forward))


def _call(forward: Callable[..., Any], *args: Any) -> Any:
    return forward(*args)
