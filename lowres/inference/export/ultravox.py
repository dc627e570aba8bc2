"""Write a composed model as a folder for vLLM's UltravoxModel."""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from tokenizers import Tokenizer
from transformers import GenerationConfig, TokenizersBackend

from lowres.config.stage import LLAMA_CPP_WINDOW
from lowres.data.audio import SAMPLE_RATE
from lowres.inference.export.chat_template import AUDIO_TOKEN, served_template
from lowres.inference.export.served_parts import ServedParts
from lowres.models.encoders.whisper import LLAMA_CPP_FLOOR, SAMPLES_PER_FRAME
from lowres.models.model_builder import ModelBuilder

_PROCESSOR = Path(__file__).with_name("ultravox_processor.py")


def write_ultravox(folder: Path, builder: ModelBuilder, parts: ServedParts) -> None:
    encoder, llm, chat, stack = parts.encoder, parts.llm, builder.chat, builder.family.stack
    modules = {
        "audio_tower": encoder.named_parameters(),
        "multi_modal_projector": parts.projector.items(),
        "language_model": llm.named_parameters(),  # without a tied head
    }
    tensors = {f"{part}.{name}": value.detach().to(llm.dtype) for part, own in modules.items() for name, value in own}
    save_torch_state_dict(tensors, folder)
    tokenizer = _tokenizer(builder)
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=chat.stop_ids, pad_token_id=chat.end_id).save_pretrained(folder)
    config = {
        "architectures": ["UltravoxModel"],
        "model_type": "ultravox",
        "dtype": str(llm.dtype).removeprefix("torch."),
        "audio_config": encoder.config.to_diff_dict(),
        "text_config": llm.config.to_diff_dict() | {"architectures": [type(llm).__name__]},
        "vocab_size": llm.config.vocab_size,
        "tie_word_embeddings": llm.config.tie_word_embeddings,
        "audio_token_index": tokenizer.convert_tokens_to_ids(AUDIO_TOKEN),
        "stack_factor": stack,
        "hidden_size": len(parts.projector["linear_1.weight"]),
        "projector_act": "swiglu",
        "projector_ln_mid": True,
    }
    _write_json(folder / "config.json", config)
    seconds = encoder.config.max_source_positions * SAMPLES_PER_FRAME // SAMPLE_RATE
    processor = {
        "processor_class": "UltravoxProcessor",
        "auto_map": {"AutoProcessor": f"{_PROCESSOR.stem}.UltravoxProcessor"},
        "features": {"feature_size": encoder.config.num_mel_bins, "chunk_length": seconds},
        "stack": stack,
        "mel_floor": LLAMA_CPP_FLOOR if builder.spec.window == LLAMA_CPP_WINDOW else None,
        "audio_token": AUDIO_TOKEN,
    }
    _write_json(folder / "processor_config.json", processor)
    shutil.copyfile(_PROCESSOR, folder / _PROCESSOR.name)


def _tokenizer(builder: ModelBuilder) -> Any:
    """Return the tokenizer of training in a plain class, since the LLM's class may rebuild it with a space prefix."""
    chat, tokenizer = builder.chat.spec, builder.tokenizer.stock
    if chat.tokenizer:
        named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        tokenizer = TokenizersBackend(tokenizer_object=Tokenizer.from_str(chat.tokenizer), **named)
    # It needs no row of the embeddings, since vLLM puts the audio in its place.
    tokenizer.add_tokens([AUDIO_TOKEN], special_tokens=True)
    tokenizer.chat_template = served_template(chat)
    return tokenizer


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
