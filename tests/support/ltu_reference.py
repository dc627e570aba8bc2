"""LTU and LTU-AS from torch's own layers, on a checkpoint laid out as their authors' are."""

import kaldi_native_fbank as kaldi
import numpy as np
import peft
import soundfile
import torch
import transformers as hf
from torch.nn import functional

from tests.support.oracle import greedy

PREFIX = "base_model.model.model."


def kaldi_fbank(wave):
    """Of 128 filters, the fourth falls between two frequencies. Kaldi refuses that, so it does those on either side."""
    edges = 700 * np.expm1(np.linspace(np.log1p(20 / 700), np.log1p(8_000 / 700), 130))
    sides = []
    for first, stop in ((0, 3), (4, 128)):
        options = kaldi.FbankOptions()
        options.frame_opts.dither, options.frame_opts.window_type = 0, "hanning"
        options.mel_opts.num_bins = stop - first
        options.mel_opts.low_freq, options.mel_opts.high_freq = edges[first], edges[stop + 1]
        computer = kaldi.OnlineFbank(options)
        computer.accept_waveform(16_000, (wave - wave.mean()).tolist())
        computer.input_finished()
        sides.append(np.stack([computer.get_frame(at) for at in range(computer.num_frames_ready)], axis=1))
    return np.concatenate([sides[0], np.full_like(sides[0][:1], np.log(np.finfo("float32").eps)), sides[1]])


def checkpoint(architecture):
    """Random, for the tiny Whisper and Llama."""
    width, shapes = (32, {}) if architecture == "ltu-as" else (768, {})

    def layer(name, *shape, bias=True):
        shapes[f"{name}.weight"] = shape
        shapes.update({f"{name}.bias": shape[:1]} if bias else {})

    if architecture == "ltu-as":
        for block in ("audio_encoder.time_tr", "audio_encoder.layer_tr"):
            for name in ("query", "key", "value", "out"):
                layer(f"{block}.attn.{name}", width, width, bias=name != "key")
            for name, shape in {"attn_ln": [width], "mlp_ln": [width], "mlp.0": [128, 32], "mlp.2": [32, 128]}.items():
                layer(f"{block}.{name}", *shape)
    else:
        shapes |= {"audio_encoder.pos_embed_a": (1, 512, width), "audio_encoder.modality_a": (1, 1, width)}
        layer("audio_encoder.patch_embed_a.proj", width, 1, 16, 16)
        layer("audio_encoder.norm_a", width)
        inner = {"attn.qkv": (2304, 768), "attn.proj": (768, 768), "mlp.fc1": (3072, 768), "mlp.fc2": (768, 3072)}
        norms = {f"norm{number}{kind}": [width] for number in (1, 2) for kind in ("", "_a", "_v")}
        for block in [*(f"blocks_a.{number}" for number in range(11)), "blocks_u.0"]:
            for name, shape in (inner | norms).items():
                layer(f"audio_encoder.{block}.{name}", *shape)
    layer("audio_proj.1", 64, width)
    for number in range(2):
        for name, outputs in (("q_proj", 64), ("v_proj", 32)):
            layer(f"layers.{number}.self_attn.{name}.lora_A.default", 4, 64, bias=False)
            layer(f"layers.{number}.self_attn.{name}.lora_B.default", outputs, 4, bias=False)
    torch.manual_seed(0)
    is_norm = {name: len(shape) == 1 and name.endswith("weight") for name, shape in shapes.items()}
    return {PREFIX + name: torch.randn(*shape) * 0.7 / width**0.5 + is_norm[name] for name, shape in shapes.items()}


def whisper_layers(folder, wave):
    """(layers, times, width), as in users' feature files."""
    encoder = hf.WhisperModel.from_pretrained(folder).encoder.eval()
    encoder.config.max_source_positions = frames = encoder.config.max_source_positions // 20 * 20
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frames])
    outputs = []
    for layer in encoder.layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    mels = hf.WhisperFeatureExtractor()(
        wave, sampling_rate=16_000, padding="longest", return_tensors="pt"
    ).input_features
    with torch.no_grad():
        encoder(functional.pad(mels, (0, 2 * frames - mels.shape[2])))
    return functional.avg_pool2d(torch.stack(outputs), (20, 1))


class Reference:
    def __init__(self, stage, tensors):
        self.stage, self.tokenizer = stage, hf.AutoTokenizer.from_pretrained(stage.model.llm)
        self.llm = hf.AutoModelForCausalLM.from_pretrained(stage.model.llm)
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"]), self.llm)
        self.held, self.parameters = {}, {}
        for name, value in ((name.removeprefix(PREFIX), value) for name, value in tensors.items()):
            self.held[name] = self.llm.model.get_parameter(name) if "lora" in name else torch.nn.Parameter()
            self.held[name].data = value.clone()
            own = name.replace("audio_encoder", "encoder").replace("audio_proj.1", "projector.output")
            self.parameters["llm.model." + own.replace(".default", "") if "lora" in name else own] = self.held[name]

    def pair(self, name):
        return self.held[f"{name}.weight"], self.held.get(f"{name}.bias")

    def block(self, hidden, heads, qkv, *names):
        first, out, second, up, down = map(self.pair, names)
        normed = functional.layer_norm(hidden, hidden.shape[-1:], *first).transpose(0, 1)
        attended, _ = functional.multi_head_attention_forward(
            normed, normed, normed, hidden.shape[-1], heads, *qkv, None, None, False, 0, *out
        )
        hidden = hidden + attended.transpose(0, 1)
        normed = functional.layer_norm(hidden, hidden.shape[-1:], *second)
        return hidden + functional.linear(functional.gelu(functional.linear(normed, *up)), *down)

    def tltr(self, wave):
        hidden = whisper_layers(self.stage.model.encoder, wave)
        for block, heads in (("audio_encoder.time_tr", 1), ("audio_encoder.layer_tr", 8)):
            weights, biases = zip(
                *(self.pair(f"{block}.attn.{name}") for name in ("query", "key", "value")), strict=True
            )
            qkv = torch.cat(weights), torch.cat([biases[0], torch.zeros(32), biases[2]])
            names = (f"{block}.{name}" for name in ("attn_ln", "attn.out", "mlp_ln", "mlp.0", "mlp.2"))
            hidden = self.block(hidden, heads, qkv, *names).transpose(0, 1)
        return hidden.mean(0)

    def cav_mae(self, wave):
        bank = torch.from_numpy(kaldi_fbank(wave))
        image = (functional.pad(bank, (0, 1024 - bank.shape[1])) + 5.081) / 4.4849
        hidden = functional.conv2d(image[None, None], *self.pair("audio_encoder.patch_embed_a.proj"), stride=16)
        hidden = (
            hidden.flatten(2).transpose(1, 2)
            + self.held["audio_encoder.pos_embed_a"]
            + self.held["audio_encoder.modality_a"]
        )
        for block, kind in [*((f"blocks_a.{number}", "") for number in range(11)), ("blocks_u.0", "_a")]:
            names = (f"norm1{kind}", "attn.proj", f"norm2{kind}", "mlp.fc1", "mlp.fc2")
            qkv = self.pair(f"audio_encoder.{block}.attn.qkv")
            hidden = self.block(hidden, 12, qkv, *(f"audio_encoder.{block}.{name}" for name in names))
        by_time = functional.layer_norm(hidden, [768], *self.pair("audio_encoder.norm_a")).reshape(8, 64, 768).mean(0)
        return (by_time[0::2] + by_time[1::2]) / 2 / 50

    def embedded(self, row, answer):
        wave, _ = soundfile.read(row["audio"], dtype="float32")
        frames = self.tltr(wave) if self.stage.model.encoder else self.cav_mae(wave)
        audio = functional.linear(functional.layer_norm(frames, frames.shape[-1:]), *self.pair("audio_proj.1"))
        spoken = f"### Input:\n{row['input']}\n\n" if row.get("input") else ""
        text = f"### Instruction:\n{row['prompt']}\n\n{spoken}### Response:\n{answer}"
        ids = self.tokenizer(text, return_tensors="pt").input_ids[0]
        return torch.cat([audio, self.llm.get_input_embeddings()(ids)])[None], ids

    def summed_loss(self, row):
        embeddings, ids = self.embedded(row, row["response"] + self.tokenizer.eos_token)
        logits = self.llm(inputs_embeds=embeddings).logits[0, -len(ids) : -1]
        return functional.cross_entropy(logits, ids[1:], reduction="sum"), len(ids) - 1

    def answer(self, row, limit):
        return greedy(self, row, limit)
