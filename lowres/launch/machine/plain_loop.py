"""The reference for `lowres doctor --train`: stock transformers and peft, on the CPU in fp32, one row at a time."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import peft
import soundfile
import torch
import transformers as hf
from torch import Tensor, nn

from lowres.config.stage import Stage
from lowres.data.audio import SAMPLE_RATE

_SAMPLES_PER_FRAME = 320


class Result(NamedTuple):
    weights: dict[str, Tensor]  # by their names in a run's weights file
    losses: list[float]
    grad_norms: list[float]


class _Row(NamedTuple):
    before_audio: Tensor
    frames: Tensor  # stacked for the projector
    after_audio: Tensor
    response: Tensor


def train(stage: Stage, start: dict[str, Tensor]) -> Result:
    """Train the tiny stage with SGD and no padding. `start` has the initial values of the trainable tensors."""
    llm: Any = hf.AutoModelForCausalLM.from_pretrained(str(stage.model.llm), use_kernels=False)
    if any(".lora_" in name for name in start):
        lora = peft.LoraConfig(r=stage.lora.rank, lora_alpha=int(stage.lora.alpha), target_modules=stage.lora.targets)
        peft.inject_adapter_in_model(lora, llm)
    width, inputs = start["projector.hidden.weight"].shape
    projector = nn.ModuleDict({"hidden": nn.Linear(inputs, width), "output": nn.Linear(width, width)})
    model = nn.ModuleDict({"llm": llm, "projector": projector})
    named = {name.replace(".default", ""): parameter for name, parameter in model.named_parameters()}
    trainable = {name: named[name] for name in start}
    for name, parameter in trainable.items():
        parameter.data.copy_(start[name])

    rows, optimizer = _read_rows(stage), torch.optim.SGD(trainable.values(), lr=stage.learning_rate)
    losses, norms = [], []
    for _ in range(stage.max_steps or 0):
        loss = torch.stack([_summed_loss(llm, projector, row) for row in rows]).sum()
        loss = loss / sum(len(row.response) for row in rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(trainable.values(), math.inf).item())
        optimizer.step()
        optimizer.zero_grad()
    return Result({name: parameter.detach() for name, parameter in trainable.items()}, losses, norms)


def _summed_loss(llm: Any, projector: nn.ModuleDict, row: _Row) -> Tensor:
    embed = llm.get_input_embeddings()
    audio = projector["output"](nn.functional.gelu(projector["hidden"](row.frames)))
    inputs = torch.cat([embed(row.before_audio), audio, embed(row.after_audio), embed(row.response)])
    logits = llm(inputs_embeds=inputs[None]).logits[0, -len(row.response) - 1 : -1]
    return nn.functional.cross_entropy(logits, row.response, reduction="sum")


@torch.no_grad()
def _read_rows(stage: Stage) -> list[_Row]:
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(str(stage.model.llm))
    encoder = hf.WhisperModel.from_pretrained(str(stage.model.encoder), use_kernels=False).encoder
    window, stack = encoder.config.max_source_positions * _SAMPLES_PER_FRAME, stage.model.projector.stack
    manifest, rows = Path(str(stage.data.train)), []
    for row in map(json.loads, manifest.read_text(encoding="utf-8").splitlines()):
        wave, _ = soundfile.read(manifest.with_name(row["audio"]), dtype="float32")
        mels = hf.WhisperFeatureExtractor()(wave, sampling_rate=SAMPLE_RATE, max_length=window, return_tensors="pt")
        frames = encoder(mels.input_features).last_hidden_state[0, : math.ceil(len(wave) / _SAMPLES_PER_FRAME)]
        frames = nn.functional.pad(frames, (0, 0, 0, -len(frames) % stack)).unflatten(0, (-1, stack)).flatten(1)
        turn = {"role": "user", "content": "<audio>" + row["prompt"]}
        prompt = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        before, after, response = (
            torch.tensor(tokenizer(text).input_ids)
            for text in (*prompt.split("<audio>"), row["response"] + tokenizer.eos_token)
        )
        rows.append(_Row(before, frames, after, response))
    return rows
