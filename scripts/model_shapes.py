"""Published models' shapes, and random models and data made to a shape. Nothing here needs the network."""

import itertools
import json
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers


def llama(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int = 32_000) -> dict:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
    }


def whisper(width: int, layers: int, heads: int, **changes: int) -> dict:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return {"model_type": "whisper", "d_model": width, **halves, **changes}


SHAPES = {
    "Vicuna-7B": llama(4096, 11008, 32, 32, 32) | {"dtype": "float16"},
    "Llama-2-7B": llama(4096, 11008, 32, 32, 32),
    "Llama-13B": llama(5120, 13824, 40, 40, 40) | {"dtype": "float16"},
    "Llama-2-70B": llama(8192, 28672, 80, 64, 8) | {"dtype": "float16"},
    "Mistral-7B": llama(4096, 14336, 32, 32, 8)
    | {"model_type": "mistral", "sliding_window": 4096, "max_position_embeddings": 32768},
    "Llama-3-8B": llama(4096, 14336, 32, 32, 8, 128_256),
    "Llama-3.2-3B": llama(3072, 8192, 28, 24, 8, 128_256)
    | {"tie_word_embeddings": True, "dtype": "bfloat16", "max_position_embeddings": 131_072},
    "mimi": {"model_type": "mimi"},
    "Qwen-7B": llama(4096, 11008, 32, 32, 32, 151_936) | {"model_type": "qwen2"},  # as its Qwen2 equivalent
    "gpt2-xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "whisper-small": whisper(768, 12, 12),
    "whisper-large-v1": whisper(1280, 32, 20),
    "whisper-large-v3": whisper(1280, 32, 20, num_mel_bins=128, vocab_size=51_866),
}


def save_config(folder: Path, shape: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape))
    return folder


def save_random_model(folder: Path, shape: dict, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Path:
    """Save a model with random weights. An LLM also gets a tokenizer in which each word is one token."""
    config = transformers.AutoConfig.from_pretrained(save_config(folder, shape))
    hears = config.model_type in ("whisper", "wav2vec2")
    with torch.device("meta"):
        model = (transformers.AutoModel if hears else transformers.AutoModelForCausalLM).from_config(config)
    # A file for each module, so that neither the device nor the host has to hold the whole model.
    files = {}
    tensors = [*model.named_parameters()]
    for number, (_, group) in enumerate(itertools.groupby(tensors, lambda item: item[0].split(".")[:3])):
        values = {name: _random_values(name, tensor.shape, device).to("cpu", dtype) for name, tensor in group}
        save_file(values, folder / f"model-{number}.safetensors")
        files |= dict.fromkeys(values, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if config.model_type == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    elif not hears:
        words = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2, "b": 3}, unk_token="<unk>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.TokenizersBackend(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return folder


def save_small_qwen2_audio(folder: Path, encoder: str, llm: str) -> Path:
    """Save a random Qwen2-Audio: an encoder the size of `encoder`, 4 layers of width 256, and `llm`'s tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llm)
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    sizes = "d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "num_mel_bins"
    whisper_config = transformers.AutoConfig.from_pretrained(encoder)
    config = transformers.Qwen2AudioConfig(
        audio_config={name: getattr(whisper_config, name) for name in sizes},
        text_config=llama(256, 768, 4, 4, 4, len(tokenizer)) | {"model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    torch.manual_seed(0)
    model = transformers.Qwen2AudioForConditionalGeneration(config)
    # Under the names of the released model, which older transformers read too.
    renames = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""}
    tensors = {
        next(new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)): value
        for name, value in model.state_dict().items()
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    extractor = transformers.WhisperFeatureExtractor(feature_size=whisper_config.num_mel_bins)
    transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def _random_values(name: str, shape: torch.Size, device: str) -> torch.Tensor:
    is_norm = len(shape) == 1 and name.endswith("weight")
    return torch.ones(shape) if is_norm else torch.randn(shape, device=device) * 0.02


def save_rows(folder: Path, rows: int, seconds: float, tokens: int, shortest: float = 1) -> Path:
    """Write a manifest in which each row has its own noise clip, and a quarter of its tokens are the prompt.

    The first row has the full size. The others have a random fraction of it, from `shortest` to 1.
    """
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    noise = random.normal(0, 0.1, round(seconds * 16_000))
    manifest = folder / "rows.jsonl"
    with manifest.open("w") as file:
        for number, share in enumerate([1, *random.uniform(shortest, 1, rows - 1)]):
            soundfile.write(folder / f"{number}.wav", noise[: round(share * len(noise))], 16_000)
            own = round(share * tokens)
            text = {"prompt": "a " * (own // 4), "response": "b " * (own - own // 4 - 1)}
            print(json.dumps({"audio": f"{number}.wav", **text}), file=file)
    return manifest


def save_stage(path: Path, encoder: Path, llm: Path, **keys: object) -> Path:
    model = {"encoder": str(encoder), "llm": str(llm), **keys.pop("model", {})}
    path.write_text(json.dumps({"model": model, "train": ["projector", "llm"], "output_dir": path.stem, **keys}))
    return path
