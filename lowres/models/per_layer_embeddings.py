"""Per-layer embeddings, as Gemma 3n and Gemma 4 have: each layer looks up the token's id in a table of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig


def table_shape(config: PreTrainedConfig) -> tuple[int, int] | None:
    """Return the rows and columns of all layers' tables together, if the LLM has them."""
    width = getattr(config, "hidden_size_per_layer_input", 0)
    return (config.vocab_size_per_layer_input, config.num_hidden_layers * width) if width else None


@contextmanager
def with_token_ids(llm: Any, ids: Tensor) -> Iterator[None]:
    """Inside the block, give the LLM the per-layer embeddings of `ids` whenever it is run on `inputs_embeds`.

    An audio token's id must be 0, which is what the stock models look up for one.
    """

    def add_embeddings(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (embeddings := kwargs.get("inputs_embeds")) is None:
            return None
        beams = len(embeddings) // len(ids)
        return args, kwargs | {"per_layer_inputs": decoder.get_per_layer_inputs(ids.repeat_interleave(beams, 0))}

    if table_shape(llm.config):
        with llm.base_model.register_forward_pre_hook(add_embeddings, with_kwargs=True):
            yield
    else:
        yield
