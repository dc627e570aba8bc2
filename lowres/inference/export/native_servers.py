"""What vLLM and llama.cpp's converter ask of each native model, by their source; see docs/serving.md."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file

from lowres.errors import LowresError
from lowres.inference.export.stock_weights import in_rotary_pairs

_MISTRAL_CONFIG = "params.json"
_AUDIO = "mm_whisper_embeddings."
# From the names of transformers' Voxtral to Mistral's. They are applied in this order.
_TO_MISTRAL = {
    r"^model\.audio_tower\.conv1": _AUDIO + "whisper_encoder.conv_layers.0",
    r"^model\.audio_tower\.conv2": _AUDIO + "whisper_encoder.conv_layers.1",
    r"^model\.audio_tower\.layer_norm": _AUDIO + "whisper_encoder.transformer.norm",
    r"^model\.audio_tower": _AUDIO + "whisper_encoder.transformer",
    r"^model\.multi_modal_projector\.linear_1": _AUDIO + "audio_language_projection.0",
    r"^model\.multi_modal_projector\.linear_2": _AUDIO + "audio_language_projection.2",
    r"^model\.language_model\.embed_tokens": _AUDIO + "tok_embeddings",
    r"^model\.language_model\.": "",
    r"^lm_head": "output",
    r"self_attn\.([qkvo])(?:ut)?_proj": r"attention.w\1",
    r"self_attn_layer_norm|input_layernorm": "attention_norm",
    r"final_layer_norm|post_attention_layernorm": "ffn_norm",
    r"fc1|mlp\.gate_proj": "feed_forward.w1",
    r"fc2|mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}


def _save_stock(model: Any, folder: Path) -> None:
    """Save with the names of the released checkpoint, which transformers restores."""
    for name in (_MISTRAL_CONFIG, "adapter_config.json"):  # they describe weights that the folder does not have
        (folder / name).unlink(missing_ok=True)
    model.save_pretrained(folder)


def _save_converted(model: Any, folder: Path) -> None:
    """Save with transformers' own names, even if the model was read from another layout."""
    model.save_pretrained(folder, save_original_format=False)


def _save_thinker(model: Any, folder: Path) -> None:
    """Save Omni's thinker with the names that it has in the whole model. vLLM finds its LLM only by those."""
    inner = r"^model\.(?=audio_tower|visual)|(?<=^model\.)language_model\."
    tensors = {f"thinker.{re.sub(inner, '', name)}": value for name, value in model.named_parameters()}
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False)


def _save_for_mistral(model: Any, folder: Path) -> None:
    if missing := [name for name in (_MISTRAL_CONFIG, "tekken.json") if not (folder / name).exists()]:
        problem = f"vLLM reads Voxtral's {' and '.join(missing)}, which the base model lacks"
        raise LowresError(problem, fix="copy Mistral's own into the base model's folder")
    tensors = {}
    for name, value in model.state_dict().items():
        if "embed_positions" in name:  # vLLM computes this table
            continue
        rotated = re.search(r"language_model.*\.[qk]_proj\.", name)
        for pattern, replacement in _TO_MISTRAL.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = in_rotary_pairs(value, model.config.text_config.head_dim) if rotated else value
    save_file(tensors, folder / "consolidated.safetensors")
    model.generation_config.save_pretrained(folder)


class Serving(NamedTuple):
    save: Callable[[Any, Path], None] = _save_stock  # for transformers
    save_for_vllm: Callable[[Any, Path], None] | None = None  # if vLLM cannot load what `save` writes
    why_not_converted: str | None = None  # by llama.cpp's convert_hf_to_gguf.py


# By the `model_type` of the stock class's config.
NATIVE_SERVING = {
    "qwen2_audio": Serving(),
    "voxtral": Serving(save_for_vllm=_save_for_mistral),
    "audioflamingo3": Serving(),
    "qwen3_asr": Serving(
        _save_converted, why_not_converted="takes only the first release's nested config, not transformers' own"
    ),
    "qwen2_5_omni_thinker": Serving(_save_thinker, why_not_converted="takes only the whole model, not its thinker"),
    "gemma3n": Serving(why_not_converted="gives a model that llama.cpp runs without audio"),
    "gemma4": Serving(),
    "granite_speech": Serving(),
    "glmasr": Serving(why_not_converted="takes only the first release's GlmasrModel, not transformers' class"),
}
