"""Write a composed model for llama.cpp: the LLM with its tokenizer in one file, and the audio's parts in another."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from lowres.inference.export.chat_template import served_template
from lowres.inference.export.served_parts import ServedParts
from lowres.inference.export.stock_weights import in_rotary_pairs
from lowres.models.chat import ChatFormat
from lowres.models.served_tokenizer import SENTENCEPIECE, llama_cpp_pre_tokenizer
from lowres.models.servers import SERVED_LLMS

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def write_model(path: Path, llm: Any, chat: ChatFormat, bos_id: int | None) -> None:
    config, attention = llm.config, llm.model.layers[0].self_attn
    writer = gguf.GGUFWriter(path, SERVED_LLMS[config.model_type].architecture)
    # llama.cpp has no sliding window for these, so it gives the same answers only within one.
    writer.add_context_length(min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_dimension_count(attention.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_sampling_temp(0.0)
    _add_tokenizer(writer, chat, bos_id, len(llm.get_input_embeddings().weight))
    _write(writer, _llm_tensors(llm))


def write_mmproj(path: Path, parts: ServedParts, stack: int, released_as: torch.dtype) -> None:
    """Write the encoder and the projector. A Whisper that was released in fp32 stays so, which can be much faster."""
    config = parts.encoder.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.MMPROJ])
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.ULTRAVOX)
    writer.add_audio_num_mel_bins(config.num_mel_bins)
    writer.add_audio_block_count(config.encoder_layers)
    writer.add_audio_embedding_length(config.d_model)
    writer.add_audio_feed_forward_length(config.encoder_ffn_dim)
    writer.add_audio_head_count(config.encoder_attention_heads)
    writer.add_audio_attention_layernorm_eps(parts.encoder.layer_norm.eps)
    writer.add_audio_stack_factor(stack)
    writer.add_audio_projection_dim(parts.llm.config.hidden_size)
    _write(writer, _audio_tensors(parts, torch.float32 if released_as == torch.float32 else torch.float16))


def _llm_tensors(llm: Any) -> Iterator[tuple[str, Tensor]]:
    served, width = SERVED_LLMS[llm.config.model_type], llm.model.layers[0].self_attn.head_dim
    names = gguf.TensorNameMap(_ARCHITECTURES[served.architecture], llm.config.num_hidden_layers)
    for name, value in llm.named_parameters():  # a tied head is left out, and llama.cpp then ties it
        rotated = served.rotates_pairs and re.search(r"\.[qk]_proj\.", name)
        yield _renamed(names, name), _stored(in_rotary_pairs(value, width) if rotated else value)
    if llm.config.rope_parameters["rope_type"] == "llama3":  # llama.cpp divides each frequency by a stored factor
        unscaled = llm.config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", unscaled / llm.model.rotary_emb.inv_freq.float()


def _audio_tensors(parts: ServedParts, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, max(parts.encoder.config.encoder_layers, 3))  # 3 for `linear_2`
    for name, value in parts.encoder.named_parameters():
        if name.startswith("conv"):  # llama.cpp takes kernels only in fp16, and biases as columns
            stored = value[:, None] if name.endswith("bias") else value.half()
        else:
            stored = _stored(value, torch.float32 if name.startswith("embed_positions") else dtype)
        yield _renamed(names, f"audio_tower.{name}"), stored
    for name, value in parts.projector.items():
        yield _renamed(names, f"audio.multi_modal_projector.{name}"), _stored(value, dtype)


def _renamed(names: gguf.TensorNameMap, name: str) -> str:
    layer, _, kind = name.rpartition(".")
    return f"{names[layer]}.{kind}"


def _stored(value: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return value.to(dtype if value.dim() > 1 else torch.float32)


def _add_tokenizer(writer: gguf.GGUFWriter, chat: ChatFormat, bos_id: int | None, rows: int) -> None:
    assert chat.spec.tokenizer
    definition, pre_tokenizer = json.loads(chat.spec.tokenizer), llama_cpp_pre_tokenizer(chat.spec.tokenizer)
    assert pre_tokenizer
    is_sentencepiece, merges = pre_tokenizer == SENTENCEPIECE, definition["model"]["merges"]
    tokens = {number: (f"[UNUSED {number}]", gguf.TokenType.UNUSED) for number in range(rows)}
    for text, number in definition["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[number] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["content"] in chat.spec.special else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts, kinds = zip(*(tokens[number] for number in range(rows)), strict=True)
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if is_sentencepiece:  # llama.cpp first joins the pair that gives the token of the highest score
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in texts])
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(chat.end_id if bos_id is None else bos_id)
    writer.add_eos_token_id(chat.end_id if chat.spec.eos_id is None else chat.spec.eos_id)
    writer.add_eot_token_id(chat.end_id)
    # The template prints all that comes before the prompt.
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(served_template(chat.spec))


@torch.no_grad()
def _write(writer: gguf.GGUFWriter, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, value in tensors:
        writer.add_tensor(name, value.detach().contiguous().numpy())
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
