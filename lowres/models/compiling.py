"""torch.compile for the parts of an LLM's layers that work token by token: all but attention itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowres.device.torch_internals import in_dispatch_mode, independent_sizes
from lowres.models.checkpointing import transformer_layers, wrap_training_forward


def compile_layers(llm: nn.Module) -> None:
    """Compile the layers for training on packed rows. Attention stays out of the graphs, which all layers share."""
    compiled = torch.compile(_call, dynamic=True)
    threads = torch.get_num_threads()

    def run(forward: Callable[..., Any], *args: Any) -> Any:
        if in_dispatch_mode():  # the CPU's memory meter is on, and must see each operation
            return forward(*args)
        # A GPU's backward pass runs in its own thread. A different thread count there would recompile everything.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with independent_sizes():
            return compiled(forward, *args)

    # The last layer is left out: its MLP runs only at the targets, so it would need separate graphs.
    for layer in transformer_layers(llm)[:-1]:
        wrap_training_forward(layer, lambda forward: partial(run, forward))


def _call(forward: Callable[..., Any], *args: Any) -> Any:
    return forward(*args)
