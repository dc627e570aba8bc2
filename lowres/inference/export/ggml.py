"""Write a Whisper model in the file format of whisper.cpp.

The file is little-endian: a magic number, the model's sizes, the mel filters, the text tokens, and then each tensor.
"""

import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

GGML_FILE = "ggml-model.bin"
_MAGIC = 0x67676D6C
_FP32, _FP16 = 0, 1
_SIZES = (
    "vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers",
    "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins",
)  # fmt: skip
# From transformers' names to OpenAI's, which whisper.cpp uses. They are applied in this order.
_RENAMES = {
    r"\.layers\.": ".blocks.",
    r"\.self_attn": ".attn",
    r"\.encoder_attn": ".cross_attn",
    r"attn_layer_norm": "attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
}


def write_ggml(path: Path, model: Any, mel_filters: np.ndarray, tokens: list[str]) -> None:
    """Write transformers' `model`, with its matrices in fp16. `mel_filters` is (frequencies, mel bins)."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    with path.open("wb") as file:
        _write_integers(file, _MAGIC, *(getattr(model.config, name) for name in _SIZES), _FP16)
        _write_integers(file, *mel_filters.T.shape)
        file.write(mel_filters.T.astype("<f4").tobytes())
        _write_integers(file, len(tokens))
        for token in tokens:
            # As in the tokenizer's decoder, a new token may be plain text.
            spelt = bytes(map(byte_of.__getitem__, token)) if set(token) <= byte_of.keys() else token.encode()
            _write_integers(file, len(spelt))
            file.write(spelt)
        for name, tensor in model.model.state_dict().items():
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            _write_tensor(file, name, tensor)


def _write_tensor(file: BinaryIO, name: str, tensor: Tensor) -> None:
    half = tensor.dim() > 1 and not name.endswith("positional_embedding")
    values = tensor.float().numpy().astype("<f2" if half else "<f4")
    if re.search(r"conv\d\.bias", name):  # whisper.cpp adds it to each frame as a column
        values = values[:, None]
    _write_integers(file, values.ndim, len(name), _FP16 if half else _FP32, *reversed(values.shape))
    file.write(name.encode())
    file.write(values.tobytes())


def _write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))
