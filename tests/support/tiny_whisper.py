"""A tiny random Whisper with a whole vocabulary, and the plain loop over the stock model."""

import json
import re
from pathlib import Path

import peft
import soundfile
import torch
import transformers as hf
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tests.support import oracle, tiny

FOLDER = "whole-whisper"
# whisper.cpp and faster-whisper know the special tokens by their places, and take windows of 30 s.
RELEASED_SIZES = {"text_tokens": 50_257, "seconds": 30, "max_target_positions": 448}


def tokenizer(text_tokens, seconds):
    bpe = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    texts = [token for token in bpe["vocab"] if not token.startswith("<|")]
    texts += [f"Ġw{number}" for number in range(len(texts), text_tokens - 1)]
    texts.append("")  # CTranslate2 knows a multilingual vocabulary by it
    names = ["startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe", "startoflm", "startofprev"]
    special = [f"<|{name}|>" for name in (*names, "nospeech", "notimestamps")]
    ids = {token: number for number, token in enumerate([*texts, "<|endoftext|>"])}
    made = hf.WhisperTokenizer(ids, list(map(tuple, bpe["merges"])), pad_token="<|endoftext|>")
    made.add_special_tokens({"extra_special_tokens": special})
    made.add_tokens([f"<|{tick * 0.02:.2f}|>" for tick in range(50 * seconds + 1)])
    made.set_prefix_tokens()
    return made


def save(folder, text_tokens=0, seconds=1, multilingual=True, **sizes):
    words = tokenizer(text_tokens, seconds)
    end, start = words.convert_tokens_to_ids(["<|endoftext|>", "<|startoftranscript|>"])
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 256}
    values = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in shape.items()}
    values |= {"d_model": 64, "max_source_positions": 50 * seconds, "max_target_positions": 48, "init_std": 0.1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = hf.WhisperConfig(**values | sizes, **ids, vocab_size=len(words), begin_suppress_tokens=None)
        model = hf.WhisperForConditionalGeneration(config)
        model.proj_out.weight.data[end].normal_(0, config.init_std)  # as the padding token, it would be all zeros
    model.generation_config = hf.GenerationConfig(
        **ids,
        is_multilingual=multilingual,
        suppress_tokens=words.convert_tokens_to_ids(["(", ")", "<|startoftranscript|>", "<|startofprev|>"]),
        begin_suppress_tokens=[words.convert_tokens_to_ids("Ġ"), end],
        max_initial_timestamp_index=50,
        alignment_heads=[[0, 0]],
    )
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=seconds).save_pretrained(folder)
    return folder


def keys(folder, **model):
    """The changes that make `Project.stage` a stage for this Whisper."""
    others = {"encoder": None, "llm": None, "projector": {"stack": 5}}
    return {"model": others | {"pretrained": str(folder), "language": "de"} | model, "train": ["decoder"]}


def stock_labels(words, text, language, task="transcribe"):
    """The stock processor's, less the start token, which the model adds itself."""
    words.set_prefix_tokens(language=language, task=task, predict_timestamps=False)
    return words(text).input_ids[1:]


def stock_model(stage, start, quantization=None):
    """The model, and its parameters by the names of a weights file. Those in `start` learn."""
    if quantization and not stage.encoder_lora:
        quantization.llm_int8_skip_modules = ["model.encoder", "proj_out"]
    model = hf.WhisperForConditionalGeneration.from_pretrained(stage.model.pretrained, quantization_config=quantization)
    if targets := {f"model.{name.partition('.lora_')[0]}" for name in start if ".lora_" in name}:
        own = {name: stage.encoder_lora for name in targets if name.startswith("model.encoder.")}
        patterns = {f"{key}_pattern": {name: getattr(it, key) for name, it in own.items()} for key in ("rank", "alpha")}
        config = peft.LoraConfig(r=stage.lora.rank, lora_alpha=stage.lora.alpha, target_modules=targets, **patterns)
        peft.inject_adapter_in_model(config, model)
    named = {re.sub(r"^model\.|\.default|\.base_layer", "", name): value for name, value in model.named_parameters()}
    for name, value in named.items():
        value.requires_grad_(name in start)
        value.data = start[name].clone() if name in start else value.data
    return model.train(), named  # otherwise NF4 computes in bf16 on some CPUs


def mels(model, wave):
    samples = max(len(wave), 320 * model.config.max_source_positions)
    return hf.WhisperFeatureExtractor()(
        wave, sampling_rate=16_000, max_length=samples, return_tensors="pt"
    ).input_features


def train(stage, start, *, optimizer="sgd", quantization=None, **_):
    model, named = stock_model(stage, start, quantization)
    words = hf.AutoTokenizer.from_pretrained(stage.model.pretrained)

    def read(manifest):
        return [
            (
                mels(model, soundfile.read(Path(manifest).parent / row["audio"], dtype="float32")[0]),
                torch.tensor([stock_labels(words, row["response"], stage.model.language)]),
            )
            for row in map(json.loads, Path(manifest).read_text().splitlines())
        ]

    def mean_loss(examples):
        total = sum(model(features, labels=labels).loss * labels.numel() for features, labels in examples)
        return total / sum(labels.numel() for _, labels in examples)

    return oracle.loop(stage, start, named, read, mean_loss, optimizer)
