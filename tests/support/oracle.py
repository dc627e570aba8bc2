"""The reference: a plain fp32 loop over stock transformers and peft, one unpadded example at a time.

It takes nothing from lowres but a stage's values and the weights to start from.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import peft
import soundfile
import torch
import transformers as hf
from torch.nn import functional


@dataclass
class Result:
    weights: dict
    losses: list
    norms: list
    eval_loss: float | None


def stock_frames(name, wave, window, model=None):
    config = hf.AutoConfig.from_pretrained(name)
    model = model or hf.AutoModel.from_pretrained(name).eval()
    if config.model_type != "whisper":
        values = hf.AutoFeatureExtractor.from_pretrained(name)(wave, sampling_rate=16_000, return_tensors="pt")
        return model(values.input_values).last_hidden_state[0]
    if window == "llama.cpp":
        # Two whole windows, and a higher floor under the power.
        length, extractor = config.max_source_positions * 320, hf.WhisperFeatureExtractor()
        mels = extractor(wave, sampling_rate=16_000, max_length=2 * length, return_tensors="pt").input_features
        floored = ((10 ** (4 * mels - 4)).clamp(min=5.96e-8).log10() + 4) / 4
        return torch.cat([model.encoder(half).last_hidden_state[0] for half in floored.chunk(2, dim=-1)])
    count = math.ceil(len(wave) / 320)
    if window == "trim":
        # A stock Whisper whose window happens to be this clip's length.
        state = model.state_dict()
        state["encoder.embed_positions.weight"] = state["encoder.embed_positions.weight"][:count]
        config.max_source_positions = count
        model = hf.WhisperModel(config).eval()
        model.load_state_dict(state)
    length = config.max_source_positions * 320
    mels = hf.WhisperFeatureExtractor()(wave, sampling_rate=16_000, max_length=length, return_tensors="pt")
    return model.encoder(mels.input_features).last_hidden_state[0, :count]


class Projector(torch.nn.Module):
    def __init__(self, spec, width, llm_width):
        super().__init__()
        self.spec = spec
        if spec.type == "ultravox":
            self.ln_pre, self.ln_mid = (torch.nn.RMSNorm(size, 1e-6) for size in (width * spec.stack, llm_width))
            self.linear_1 = torch.nn.Linear(width * spec.stack, 2 * llm_width, bias=False)
            self.linear_2 = torch.nn.Linear(llm_width, llm_width, bias=False)
            return
        if spec.type == "qformer":
            self.queries = torch.nn.Parameter(torch.empty(3, width))
            self.positions = torch.nn.Parameter(torch.empty(3 * spec.stack, width))
            layer = torch.nn.TransformerDecoderLayer(width, 1, 4 * width, dropout=0.0, activation="gelu")
            self.layers = torch.nn.TransformerDecoder(layer, 2).layers
        elif spec.type == "mlp":
            self.hidden = torch.nn.Linear(width * spec.stack, llm_width)
        inputs = {"linear": width * spec.stack, "mlp": llm_width, "qformer": width}[spec.type]
        self.output = torch.nn.Linear(inputs, llm_width)

    def forward(self, frames):
        size = self.spec.stack * (3 if self.spec.type == "qformer" else 1)
        tokens = []
        for group in frames.split(size):
            group = torch.cat([group, torch.zeros(size - len(group), group.shape[1])])
            if self.spec.type == "ultravox":
                hidden, half = self.linear_1(self.ln_pre(group.reshape(1, -1))), self.linear_2.in_features
                tokens.append(self.linear_2(self.ln_mid(hidden[:, :half] * functional.silu(hidden[:, half:]))))
                continue
            if self.spec.type == "qformer":
                hidden = self.queries
                for layer in self.layers:
                    hidden = layer(hidden, group + self.positions)
            else:
                hidden = group.reshape(1, -1)
                hidden = functional.gelu(self.hidden(hidden)) if self.spec.type == "mlp" else hidden
            tokens.append(self.output(hidden))
        return torch.cat(tokens)[: math.ceil(len(frames) / self.spec.stack)]


def as_conversation(row):
    if "messages" in row:
        return row["messages"], row.get("audios", [])
    turns = [("user", "<audio>" + row["prompt"]), ("assistant", row["response"])]
    return [{"role": role, "content": content} for role, content in turns], [row["audio"]]


def pieces_of(tokenizer, messages, clips):
    """Ids or a clip's frames, each with whether it is predicted."""
    pieces, spoken, clips = [], "", iter(clips)
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        if tokenizer.chat_template:
            given = tokenizer.apply_chat_template(messages[:at], tokenize=False, add_generation_prompt=True)
        else:
            given = spoken + messages[at - 1]["content"] + "\n"
        for number, text in enumerate(given.removeprefix(spoken).split("<audio>")):
            pieces += [(next(clips), False)] if number else []
            pieces.append((torch.tensor(tokenizer(text).input_ids, dtype=torch.long), False))
        answer = messages[at]["content"] + tokenizer.eos_token
        pieces.append((torch.tensor(tokenizer(answer).input_ids), True))
        spoken = given + answer
    return pieces


def read_examples(stage, manifest):
    return _read_examples(stage.model.encoder, stage.model.window, stage.model.llm, manifest)


@cache
def _read_examples(encoder, window, llm, manifest):
    tokenizer = hf.AutoTokenizer.from_pretrained(llm)
    examples = []
    for line in Path(manifest).read_text().splitlines():
        messages, paths = as_conversation(json.loads(line))
        waves = [soundfile.read(Path(manifest).parent / path, dtype="float32")[0] for path in paths]
        with torch.no_grad():
            examples.append(pieces_of(tokenizer, messages, [stock_frames(encoder, wave, window) for wave in waves]))
    return examples


def mean_loss(llm, projector, examples):
    embed = llm.get_input_embeddings()
    total = count = 0
    for pieces in examples:
        inputs = [projector(values) if values.is_floating_point() else embed(values) for values, _ in pieces]
        labels = torch.cat(
            [
                ids if predicted else torch.full((len(own),), -100)
                for own, (ids, predicted) in zip(inputs, pieces, strict=True)
            ]
        )
        targets = int((labels >= 0).sum())
        total = total + llm(inputs_embeds=torch.cat(inputs)[None], labels=labels[None]).loss * targets
        count += targets
    return total / count


def stock_model(stage, start, width, tuning="lora", quantization=None):
    """The LLM, the projector, and their parameters by the names of a weights file."""
    llm = hf.AutoModelForCausalLM.from_pretrained(stage.model.llm, quantization_config=quantization)
    projector = Projector(stage.model.projector, width, llm.config.hidden_size)
    if any("lora_" in name for name in start):
        targets = {name.split(".")[-3] for name in start if "lora_" in name}
        config = peft.LoraConfig(r=stage.lora.rank, lora_alpha=stage.lora.alpha, target_modules=targets)
        llm = peft.get_peft_model(llm, config)
    named = {f"projector.{name}": value for name, value in projector.named_parameters()}
    for name, value in llm.named_parameters():
        named["llm." + name.removeprefix("base_model.model.").replace(".default", "").replace(".base_layer", "")] = (
            value
        )
    for name, value in start.items():
        named[name].data.copy_(value)
    for name, value in named.items():
        part = name.split(".")[0]
        value.requires_grad_(part in stage.train and (part == "projector" or tuning == "full" or "lora_" in name))
    return llm, projector, named


class WithEncoder:
    """A composed model whose encoder learns too, one row at a time."""

    def __init__(self, stage, start):
        self.stage, self.tokenizer = stage, hf.AutoTokenizer.from_pretrained(stage.model.llm)
        own = {
            name.removeprefix("encoder.stock."): value for name, value in start.items() if name.startswith("encoder.")
        }
        rest = {name: value for name, value in start.items() if not name.startswith("encoder.")}
        self.llm, self.projector, named = stock_model(stage, rest, 32)
        self.hearing = hf.AutoModel.from_pretrained(stage.model.encoder)
        encoder = self.hearing.encoder if self.hearing.config.model_type == "whisper" else self.hearing
        if lora := stage.encoder_lora:
            peft.inject_adapter_in_model(
                peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=["q_proj", "v_proj"]), encoder
            )
        self.hearing.eval()
        self.parameters = {name: named[name] for name in rest}
        for name, value in own.items():
            held = encoder.get_parameter(re.sub(r"(lora_.)", r"\1.default", name))
            self.parameters[f"encoder.stock.{name}"] = held.requires_grad_()
            held.data.copy_(value if ".lora_" in name else held.data)

    def pieces(self, row):
        messages, (path,) = as_conversation(row)
        model = self.stage.model
        frames = stock_frames(model.encoder, soundfile.read(path, dtype="float32")[0], model.window, self.hearing)
        return pieces_of(self.tokenizer, messages, [frames])

    def summed_loss(self, row):
        pieces = self.pieces(row)
        return mean_loss(self.llm, self.projector, [pieces]) * len(pieces[-1][0]), len(pieces[-1][0])

    def embedded(self, row, _):
        embed, given = self.llm.get_input_embeddings(), [values for values, _ in self.pieces(row)[:-1]]
        embeddings = torch.cat(
            [self.projector(values) if values.is_floating_point() else embed(values) for values in given]
        )
        return embeddings[None], torch.cat([given[0], given[2]])

    def answer(self, row, limit):
        return greedy(self, row, limit)


def greedy(model, row, limit):
    embeddings, ids = model.embedded(row, "")
    end = model.tokenizer.eos_token_id
    new = model.llm.generate(inputs_embeds=embeddings, max_new_tokens=limit - len(ids), eos_token_id=end)
    return model.tokenizer.decode(new[0]).removesuffix(model.tokenizer.eos_token).strip()


def whisper_examples(stage, model, manifest):
    """Each row's features and labels, by the stock processor."""
    words = hf.AutoTokenizer.from_pretrained(stage.model.pretrained, language=stage.model.language, task="transcribe")
    window = {"sampling_rate": 16_000, "max_length": 320 * model.config.max_source_positions, "return_tensors": "pt"}
    return [
        (
            hf.WhisperFeatureExtractor()(
                soundfile.read(Path(manifest).parent / row["audio"])[0], **window
            ).input_features,
            torch.tensor([words(row["response"]).input_ids[1:]]),
        )
        for row in map(json.loads, Path(manifest).read_text().splitlines())
    ]


def whisper_loss(model, examples):
    total = sum(model(input_features=features, labels=labels).loss * labels.numel() for features, labels in examples)
    return total / sum(labels.numel() for _, labels in examples)


def train(stage, start, *, tuning="lora", optimizer="sgd", quantization=None):
    llm, projector, named = stock_model(
        stage, start, hf.AutoConfig.from_pretrained(stage.model.encoder).hidden_size, tuning, quantization
    )
    return loop(stage, start, named, partial(read_examples, stage), partial(mean_loss, llm, projector), optimizer)


def loop(stage, start, named, read, loss_of, optimizer):
    """`read` gives a manifest's examples, and `loss_of` the mean loss of some of them."""
    examples = read(stage.data.train)
    trainable = [value for value in named.values() if value.requires_grad]
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer]
    stepper = kind(trainable, lr=stage.learning_rate, weight_decay=stage.weight_decay)
    scheduler = hf.get_scheduler(stage.schedule, stepper, stage.warmup_steps, stage.max_steps)
    steps = []
    for epoch in range(stage.max_steps):
        random = np.random.RandomState([stage.seed, epoch])
        order = random.permutation(len(examples))
        if stage.data.group_by_audio:
            clips = [json.loads(line)["audio"] for line in Path(stage.data.train).read_text().splitlines()]
            turn = dict(zip(dict.fromkeys(clips), random.permutation(len(set(clips))), strict=True))
            order = np.array(sorted(order, key=lambda position: turn[clips[position]]))
        steps += np.split(order, range(stage.batch_size, len(examples), stage.batch_size))
    losses, norms = [], []
    for number, positions in enumerate(steps[: stage.max_steps], 1):
        if number <= stage.warmup_steps:  # transformers would begin at zero
            stepper.param_groups[0]["lr"] = stage.learning_rate * number / stage.warmup_steps
        loss = loss_of([examples[position] for position in positions])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, stage.max_grad_norm or math.inf).item())
        losses.append(loss.item())
        for value in trainable:  # a step of text alone does not reach the projector
            value.grad = torch.zeros_like(value) if value.grad is None else value.grad
        stepper.step()
        scheduler.step()
        stepper.zero_grad()
    eval_loss = loss_of(read(stage.data.eval)).item() if stage.data.eval else None
    weights = {name: value.detach() for name, value in named.items() if value.requires_grad or name in start}
    return Result(weights, losses, norms, eval_loss)
