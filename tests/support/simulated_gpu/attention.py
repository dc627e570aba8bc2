"""CUDA's fused kernels for attention and LSTM cells, with the limits that they have there."""

from itertools import pairwise

import torch

from tests.support.simulated_gpu.operations import ATEN, aten, kernels, on_device, on_host
from tests.support.simulated_gpu.runtime import CARD


def _flash_takes(query, key, value):
    width = query.shape[-1]
    return (
        CARD.compute_capability >= 8
        and query.dtype == key.dtype == value.dtype != torch.float32
        and width <= 256
        and not (CARD.compute_capability not in (8.0, 9.0) and 192 < width <= 224)  # in the backward pass
    )


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if CARD.compute_capability >= 9 and query.dtype != torch.float32 and torch.backends.cuda.cudnn_sdp_enabled():
        raise AssertionError("SDPA would take cuDNN's kernel, which prepares anew for each length")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    fused = query.shape[1] == key.shape[1] or (attn_mask is None and _flash_takes(query, key, value))
    # The CPU's fused kernel has no dropout, and gives a mask no gradient.
    if fused and not dropout_p and not (attn_mask is not None and attn_mask.requires_grad):
        options = {"attn_mask": attn_mask, "scale": scale}
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, **options)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def varlen_weights(query, key, query_starts, key_starts, causal, scale, left, right):
    """For each sequence, its slices and its (heads, queries, keys) weights. A mask ends at the last key."""
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * scale
        rows, columns = scores.shape[1:]
        behind = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
        if causal or right >= 0:
            scores.masked_fill_(behind < (0 if causal else -right), -torch.inf)
        if left >= 0:
            scores.masked_fill_(behind > left, -torch.inf)
        yield queries, keys, scores.softmax(-1)


def _prepared(query, key, value, query_starts, key_starts, longest, causal, options):
    tensors = query, key, value, query_starts, key_starts
    if len({tensor.device for tensor in tensors}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    if not _flash_takes(query, key, value) or query.shape[-1] % 8 or any(it.stride(-1) != 1 for it in tensors):
        raise RuntimeError(f"FlashAttention cannot take {query.dtype}, {key.dtype} of {query.shape} on a {CARD.name}")
    query, key, value, query_starts, key_starts = map(on_host, tensors)
    for starts, states, most in zip((query_starts, key_starts), (query, key), longest, strict=True):
        assert (starts.dtype, starts[0], starts[-1]) == (torch.int32, 0, len(states))
        assert starts.diff().max() <= most
    key, value = (it.float().repeat_interleave(query.shape[1] // it.shape[1], 1) for it in (key, value))
    scale = options.get("scale") or query.shape[-1] ** -0.5
    window = options.get("window_size_left", -1), options.get("window_size_right", -1)
    weights = varlen_weights(query.float(), key, query_starts, key_starts, causal, scale, *window)
    return query.float(), key, value, scale, weights


def _flash_forward(query, key, value, query_starts, key_starts, most_q, most_k, dropout, causal, _, **options):
    assert not dropout
    kernels["_flash_attention_forward"] += 1
    *_, values, _, weights = _prepared(query, key, value, query_starts, key_starts, (most_q, most_k), causal, options)
    result = torch.cat([torch.einsum("hqk,khd->qhd", own, values[keys]) for _, keys, own in weights])
    unread = [torch.empty(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))]
    return tuple(map(on_device, [result.to(query.dtype).contiguous(), *unread]))


def _flash_backward(gradient, query, key, value, _, __, query_starts, key_starts, most_q, most_k, *rest, **options):
    kernels["_flash_attention_backward"] += 1
    queries, keys, values, scale, weights = _prepared(
        query, key, value, query_starts, key_starts, (most_q, most_k), rest[1], options
    )
    gradient, found = on_host(gradient).float(), [torch.zeros(it.shape) for it in (queries, keys, values)]
    for rows, columns, own in weights:
        of_weights = torch.einsum("qhd,khd->hqk", gradient[rows], values[columns])
        of_scores = own * (of_weights - (own * of_weights).sum(-1, keepdim=True)) * scale
        found[0][rows] = torch.einsum("hqk,khd->qhd", of_scores, keys[columns])
        found[1][columns] = torch.einsum("hqk,qhd->khd", of_scores, queries[rows])
        found[2][columns] = torch.einsum("hqk,qhd->khd", own, gradient[rows])
    return tuple(
        on_device(total.unflatten(1, (given.shape[1], -1)).sum(2).to(given.dtype))
        for total, given in zip(found, (query, key, value), strict=True)
    )


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def register():
    ATEN.impl("scaled_dot_product_attention", _sdpa, "AutogradPrivateUse1")
    ATEN.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    ATEN.impl("_flash_attention_forward", _flash_forward, "PrivateUse1")
    ATEN.impl("_flash_attention_backward", _flash_backward, "PrivateUse1")
