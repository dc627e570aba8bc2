"""Trainable rows of the embeddings and the output layer, for `model.new_tokens` and for a codec's tokens.

They take the place of the pretrained matrices' rows, or come after them. Those matrices keep their shape, and each row
is a tensor of its own, so a later stage can add tokens or change its tuning and still load every saved tensor.
A codec has thousands of tokens, so theirs are one tensor.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowres.engines.base import DerivedWeights
from lowres.engines.zero.deepspeed_internals import full_shape, gathered
from lowres.models.new_tokens import NewTokens

# A row is saved as LAYER.new_rows.ID, and those of a codec as LAYER.new_rows.block.
ROWS = ".new_rows."
_ROWS_AT_A_TIME = 4096


class TokenRows(DerivedWeights):
    ids: Tensor

    def __init__(self, tokens: NewTokens, matrix: nn.Parameter, tied_to: "TokenRows | None" = None) -> None:
        super().__init__()
        self._tokens, self._matrix = tokens, (matrix,)  # in a tuple, so that it is not registered here too
        self.vocabulary_size = max(full_shape(matrix)[0], max(tokens.all_ids) + 1)
        self.register_buffer("ids", torch.tensor(tokens.all_ids), persistent=False)
        if tied_to:
            rows = list(tied_to.parameters())
        else:
            with gathered(matrix):
                rows = [nn.Parameter(row) for row in self._first_values(matrix.detach())]
                rows += [nn.Parameter(_drawn_like(matrix.detach(), len(tokens.block)))] if tokens.block else []
        for name, row in zip([*map(str, tokens.ids), *["block"] * bool(tokens.block)], rows, strict=True):
            self.register_parameter(name, row)

    def _first_values(self, matrix: Tensor) -> list[Tensor]:
        """Return each token's own row or, if it has none, the mean of the known rows."""
        ids, known, unknown, _ = self._tokens
        if matrix.is_meta:
            return [torch.empty(matrix.shape[1], device="meta") for _ in ids]
        mean = _mean_row(matrix[: known * bool(unknown)])
        return [(mean if number in unknown else matrix[number].cpu()).to(torch.float32, copy=True) for number in ids]

    def derive(self, initial: Mapping[nn.Parameter, Tensor]) -> dict[nn.Parameter, Tensor]:
        matrix = initial.get(self._matrix[0])
        return {} if matrix is None else dict(zip(self.parameters(), self._first_values(matrix), strict=False))

    def forward(self, use: Callable[[Tensor], Tensor]) -> Tensor:
        """Call `use` on the matrix of all the rows. ZeRO-3 has them whole only during this call."""
        parts = [torch.atleast_2d(row) for row in self.parameters()]
        return use(parts[0] if len(parts) == 1 else torch.cat(parts))

    def all_logits(self, hidden: Tensor, pretrained: Tensor, bias: Tensor | None) -> Tensor:
        """Put these tokens' logits among the `pretrained` ones. A token beyond those has no bias."""
        own = self(lambda rows: functional.linear(hidden, rows.to(hidden.dtype)))
        padding = 0, self.vocabulary_size - pretrained.shape[-1]
        if bias is not None:
            own = own + functional.pad(bias, padding)[self.ids]
        return functional.pad(pretrained, padding).index_copy(-1, self.ids, own.to(pretrained.dtype))


def _mean_row(matrix: Tensor, of: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
    parts = (of(part.cpu().float()).sum(0) for part in matrix.split(_ROWS_AT_A_TIME))
    return torch.stack(list(parts)).sum(0) / len(matrix)


def _drawn_like(matrix: Tensor, count: int) -> Tensor:
    """Draw rows with the mean and spread of the matrix's. Equal rows would give the LLM no way to tell them apart."""
    if matrix.is_meta:
        return torch.empty(count, matrix.shape[1], device="meta")
    mean = _mean_row(matrix)
    spread = _mean_row(matrix, lambda rows: (rows - mean).square()).sqrt()
    return torch.randn(count, len(mean), dtype=torch.float32).mul_(spread).add_(mean)


class _Embedding(nn.Module):
    places: Tensor

    def __init__(self, stock: Any, rows: TokenRows) -> None:
        super().__init__()
        self.base_layer, self.new_rows = stock, rows  # `by_stored_name` leaves `base_layer` out, as it does for peft
        self._last = full_shape(stock.weight)[0] - 1
        places = torch.full((rows.vocabulary_size,), -1)
        places[rows.ids] = torch.arange(len(rows.ids))
        self.register_buffer("places", places, persistent=False)

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    def forward(self, ids: Tensor) -> Tensor:
        pretrained, places = self.base_layer(ids.clamp(max=self._last)), self.places[ids]
        scale = getattr(self.base_layer, "embed_scale", 1)  # Gemma has one
        own = (self.new_rows(partial(functional.embedding, places.clamp(min=0))) * scale).to(pretrained.dtype)
        return torch.where(places[..., None] < 0, pretrained, own)


def add_token_rows(decoder: Any, head: Any, tokens: NewTokens, *, learns: bool) -> int:
    """Give the tokens rows in the embeddings and in `head`, tied if those are. Return the vocabulary's size."""
    stock = decoder.get_input_embeddings()
    rows = TokenRows(tokens, stock.weight).requires_grad_(learns)
    decoder.set_input_embeddings(_Embedding(stock, rows))
    tied_to = rows if head.weight is stock.weight else None
    head.new_rows = TokenRows(tokens, head.weight, tied_to).requires_grad_(learns)
    if isinstance(head, nn.Linear):  # `ChunkedHead` reads them itself
        head.register_forward_hook(_with_new_logits, prepend=True)
    return rows.vocabulary_size


def _with_new_logits(head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    return head.new_rows.all_logits(inputs[0], logits, head.bias)
