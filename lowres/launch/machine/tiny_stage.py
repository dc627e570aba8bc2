"""The stage that `lowres doctor --train` trains: tiny random models and a few rows of noise, with no download."""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from lowres.data.audio import SAMPLE_RATE

_WORDS = ["<unk>", "</s>", "user", "assistant", *(f"w{number}" for number in range(60))]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def save_stage(folder: Path, devices: int) -> Path:
    """Write the stage's files, and return its YAML. Each step takes all rows, which split unevenly among devices."""
    rows = 5 * devices + 1
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _save_encoder(folder / "encoder")
        _save_llm(folder / "llm")
    _save_rows(folder / "rows.jsonl", rows)
    stage = {
        "model": {"encoder": "./encoder", "llm": "./llm", "projector": {"type": "mlp", "stack": 2}},
        "train": ["projector", "llm"],
        "lora": {"rank": 8, "alpha": 16, "dropout": 0.0, "targets": ["q_proj", "k_proj", "v_proj", "down_proj"]},
        "data": {"train": "rows.jsonl", "max_seconds": 1, "max_tokens": 128},
        "batch_size": rows,
        "max_steps": 3,
        "learning_rate": 0.01,
        "schedule": "constant",
        "max_grad_norm": 0,  # clipping would hide a gradient of the wrong size
        "output_dir": "run",
    }
    (folder / "stage.yaml").write_text(json.dumps(stage), encoding="utf-8")
    return folder / "stage.yaml"


def _save_encoder(folder: Path) -> None:
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 64}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    values = {"d_model": 64, "max_source_positions": 50, "vocab_size": 8, "begin_suppress_tokens": None}
    _save(hf.WhisperModel(hf.WhisperConfig.from_dict(values | halves | tokens)), folder)


def _save_llm(folder: Path) -> None:
    """Save a Llama with grouped-query attention and a real model's head size, so it uses the same attention kernels."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": len(_WORDS)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    llm = hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(sizes | heads))
    for layer in llm.model.modules():
        if isinstance(layer, nn.Linear):
            # Each row has only -s, 0 and s, which int8 and NF4 store exactly, so one reference fits all of them.
            scales = torch.empty(layer.out_features, 1).uniform_(0.02, 0.05).bfloat16().float()
            layer.weight.data = scales * torch.randint_like(layer.weight, -1, 2)
    _save(llm, folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.TokenizersBackend(tokenizer_object=words, eos_token="</s>", chat_template=_TEMPLATE).save_pretrained(folder)


def _save(model: hf.PreTrainedModel, folder: Path) -> None:
    # The model's own save_pretrained would import DeepSpeed, which takes seconds.
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")


def _save_rows(manifest: Path, count: int) -> None:
    """Write rows of varied length. Some use the same clip, so that they have a shared prefix."""
    random, clips = np.random.default_rng(0), count - count // 3
    for number in range(clips):
        noise = random.normal(0, random.uniform(0.01, 0.2), round(random.uniform(0.2, 1) * SAMPLE_RATE))
        soundfile.write(manifest.with_name(f"{number}.wav"), noise, SAMPLE_RATE)

    def text() -> str:
        return " ".join(random.choice(_WORDS[4:], random.integers(2, 30)))

    rows = [{"audio": f"{number % clips}.wav", "prompt": text(), "response": text()} for number in range(count)]
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
