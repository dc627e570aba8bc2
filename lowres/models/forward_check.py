"""Check that lowres's forward pass through an LLM equals the stock model's from token ids.

lowres gives an LLM embeddings in place of ids, pads rows without a mask, and takes logits only at the targets. Not
every causal LM allows that. Both passes here have the same shapes, so they round alike, in any dtype.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowres.config.settings import Settings
from lowres.device.cuda import send
from lowres.errors import LowresError
from lowres.models.batches import AudioTextBatch, Clips, TokenIds, TokenRow, make_batch
from lowres.models.llm import ANOTHER_LLM, LanguageModel

_TOKENS, _HALF = 16, 8


@torch.no_grad()
def require_stock_forward(
    model: Any,
    llm: LanguageModel,
    clips: Clips,
    settings: Settings,
    device: torch.device,
) -> None:
    """Refuse an LLM that differs. An engine may have wrapped `model`, and no row uses the dummy `clips`."""
    # Ordinary tokens: special ones are at a vocabulary's ends. The two rows have the same first half.
    ids = [llm.rows // 8 + at * llm.rows // (4 * _TOKENS) for at in range(_TOKENS + 1)]
    rows = [TokenRow([], [it[:1], it[1:]]) for it in (ids, ids[:_HALF] + ids[: _TOKENS + 1 - _HALF])]
    batch = send(make_batch(clips, 0, rows, settings.changed(packing=False), varlen=False), device)
    states: list[Tensor] = []

    def keep_input(_: object, inputs: tuple[Tensor, ...], __: object) -> None:
        states.append(inputs[0].flatten(0, -2).float())

    with model.llm.get_output_embeddings().register_forward_hook(keep_input):
        loss, logits = model(batch), model(TokenIds(batch.input_ids))
    if reason := _difference(batch, loss, logits, states, 1e-3 if settings.dtype == "fp32" else 0.03):
        raise LowresError(
            f"{llm.source.name} is a `{llm.config.model_type}` model that lowres would train wrongly: {reason}",
            key=llm.source.key,
            fix=ANOTHER_LLM,
        )


def _difference(batch: AudioTextBatch, loss: Tensor, logits: Tensor, states: list[Tensor], limit: float) -> str | None:
    ours, stock = states[0], states[-1][batch.target_places]
    if (error := _relative_error(ours, stock)) > limit:
        return f"given its own embeddings in place of token ids, its last hidden states differ by {error:.1%}"
    if (error := _relative_error(stock[_TOKENS : _TOKENS + _HALF], stock[:_HALF])) > limit:
        return f"it is not causal, since later tokens change the hidden states of earlier ones by {error:.1%}"
    stock_loss = cross_entropy(logits.flatten(0, 1)[batch.target_places].float(), batch.target_ids, reduction="sum")
    if (error := abs(loss.item() / stock_loss.item() - 1)) > limit:
        return f"the loss from its logits at the targets alone differs by {error:.1%} from that of all its logits"
    return None


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the median over tokens, since rounding may send a few to another expert."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).cpu().median().item()
