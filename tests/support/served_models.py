"""Tiny random models that llama.cpp and vLLM can take, and runs of them that need no launch."""

import json

import numpy as np
import soundfile
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.models.lora import by_stored_name
from lowres.models.model_builder import ModelBuilder
from lowres.run.folder import ModelRecord, RunFolder, TrainedEncoder
from lowres.train.weights import write_final
from tests.support import tiny

PROMPT = 'Isn\'t it 12345 Hz?\n Say "high" \\n or [laugh] $low, café'
LORA = LoraSpec(rank=2, alpha=3, targets=["q_proj", "k_proj", "down_proj"])
END = "<|over|>"  # llama.cpp knows the usual ends of a turn by their text, but not this one
# It prints the date and has a system prompt of its own, and its answers begin with a space.
TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}{{ strftime_now('%Y') }} Be brief.\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "\n{% endfor %}"
)
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The `model_type`, the keys of its config, the kind of its tokenizer, and its template.
LLMS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}, "llama-bpe", TEMPLATE),
    "smollm": ("llama", {"tie_word_embeddings": True}, "smollm", tiny.CHATML),
    "mistral": ("mistral", {}, "sentencepiece", TEMPLATE),
    "base": ("llama", {}, "sentencepiece", None),
    "qwen2": ("qwen2", {"vocab_size": 448}, "qwen2", tiny.CHATML),
    "qwen3": ("qwen3", {"head_dim": 32}, "gpt-2", TEMPLATE),
}


def tokenizer(kind, template):
    special = ["<unk>", "<s>", "</s>", END, "<|im_start|>", "<|im_end|>"]
    texts = [*tiny.PROMPTS, *tiny.RESPONSES, "user assistant system Isn't 12345 2345 345 Hz?\n Say"]
    bpe = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        bpe.pre_tokenizer = pre_tokenizers.Metaspace()
        special += [f"<0x{byte:02X}>" for byte in range(256)]
        bpe.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, special_tokens=special, show_progress=False))
        model = json.loads(bpe.to_str())["model"]
        made = hf.LlamaTokenizer(model["vocab"], list(map(tuple, model["merges"])), add_bos_token=True)
        made.add_tokens(special[3:6], special_tokens=True)
        made.chat_template = template
        return made
    patterns = {"qwen2": PRETOKENIZE_REGEX, "llama-bpe": PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")}
    steps = [pre_tokenizers.Split(Regex(patterns[kind]), "isolated")] if kind in patterns else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in patterns)]
    # The merges are learnt with another split, so that a wrong split would use them.
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    bpe.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    bpe.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return hf.TokenizersBackend(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_llm(folder, name, **changes):
    kind, keys, tokens, template = LLMS[name]
    torch.manual_seed(0)
    (words := tokenizer(tokens, template)).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(words), "initializer_range": 0.15}
    llm = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes | keys | changes))
    vary_vectors(llm)
    # It answers in letters, since each tool prints broken characters in its own way.
    for number, row in enumerate(llm.lm_head.weight.data):
        text = words.decode([number]) if number < len(words) else ""
        row *= 1 if text.isascii() and text.strip().isalnum() else 0.1
    llm.save_pretrained(folder)
    return folder


def save_encoder(folder, assets):
    """The tiny Whisper, with a window of 30 s."""
    torch.manual_seed(0)
    config = hf.AutoConfig.from_pretrained(assets / "whisper", max_source_positions=1500, encoder_layers=1)
    vary_vectors(whisper := hf.WhisperModel(config))
    whisper.encoder.embed_positions.weight.data *= 0.2  # or the clip would hardly matter
    whisper.save_pretrained(folder)
    return folder


def vary_vectors(model):
    """New biases are all 0 and new norms all 1, which would hide one that is lost."""
    for value in model.parameters():
        value.data += 0.1 * torch.randn_like(value) * (value.dim() == 1)


def save_clip(path, seconds, hertz, volume=1.0):
    wave = tiny.tone(seconds, hertz)
    soundfile.write(path, volume * wave * np.sin(np.linspace(0, 40, len(wave))), 16_000, subtype="FLOAT")
    return path


def save_run(
    folder, model, *, train=("encoder", "projector", "llm"), lora=LORA, encoder_lora=None, quantization="none"
):
    """A finished run, in which random changes stand for training."""
    encoder = TrainedEncoder(lora=encoder_lora) if "encoder" in train else None
    builder = ModelBuilder(spec := ModelSpec(**model), lora, encoder)
    built = builder.build(Settings(device="cpu"), train, 0, torch.device("cpu"), whole_encoder=not encoder_lora)
    trained = {name: value.detach() for name, value in by_stored_name(built).items() if value.requires_grad}
    tensors = {name: it + (0.5 * it.abs().mean() or 0.1) * torch.randn_like(it) for name, it in trained.items()}
    keys = {"dtype": "fp32", "quantization": quantization, "prompt": PROMPT, "max_tokens": 64, "learnt": {}}
    record = ModelRecord(model=spec, lora=builder.lora, encoder=builder.trained_encoder, **keys)
    write_final(RunFolder(folder), record, tensors, {})
    return folder
