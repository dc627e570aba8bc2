"""Random rows that share their beginnings, and attention over them held to attention over each alone."""

import torch
import transformers as hf
from torch.nn import functional

from lowres.device.cuda import send
from lowres.models.packing import attention
from lowres.models.packing.rows import pack


def random_rows(chance):
    rows = [[chance.randrange(3) for _ in range(chance.randint(1, 30))]]
    for _ in range(chance.randrange(25)):
        stem = chance.choice(rows)
        rows.append(
            stem[: chance.randint(0, len(stem))] + [chance.randrange(3) for _ in range(chance.choice([0, 3, 90]))]
        )
    return [row for row in rows if row]


def assert_rows_attend_alone(rows, chance, device, *, varlen):
    share, window = chance.random() < 0.8, chance.choice([None, 5, 50])
    packed = pack(rows, share=share)
    tokens, packing = packed.tokens, attention.Packing.of(packed, chance.choice([0, 30]), varlen=varlen)
    beginnings = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    assert len(tokens) == (len(beginnings) if share else sum(map(len, rows)))
    assert varlen or all(block.keys.numel() <= len(tokens) for block in packing.attention.masked)

    dtype, tolerances = (torch.float16, {"rtol": 0, "atol": 3e-3}) if varlen else (torch.float32, {})
    inputs = [torch.randn(1, heads, len(tokens), 8).to(dtype) for heads in (4, 2, 2)]
    attend = hf.AttentionInterface()[attention.NAME]
    result, _ = attend(None, *send(inputs, device), None, packing=send(packing, device), sliding_window=window)
    result = result.cpu().float()
    for row, at in zip(rows, packed.places, strict=True):
        assert [tokens[place] for place in at] == row
        assert packing.positions[at].tolist() == list(range(len(row)))
        mask = torch.ones(len(row), len(row), dtype=torch.bool).tril().triu(1 - (window or len(row)))
        alone = [states[:, :, at].float() for states in inputs]
        expected = functional.scaled_dot_product_attention(*alone, mask, enable_gqa=True)
        torch.testing.assert_close(result[:, at], expected.transpose(1, 2), **tolerances)
