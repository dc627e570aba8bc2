"""The benchmark's baseline: a plan's stage as transformers' Trainer and peft would run it. Prints its figures as JSON.

From lowres it takes only what makes the work the same: token ids, starting weights and, if asked, each step's rows.
"""

import argparse
import gc
import json
import math
import sys
import time
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path

import peft
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowres.data.audio import SAMPLE_RATE, read_clip
from lowres.data.examples import clips_of
from lowres.data.index import Index
from lowres.data.order import steps_of
from lowres.device import cuda
from lowres.device.meters import Meter, make_meter
from lowres.device.precision import TORCH_DTYPES, autocast
from lowres.models.pretrained import silence_transformers
from lowres.plan.plan import Plan
from lowres.run.folder import read_stored
from lowres.tasks.audio_llm.task import AudioLlmTask

SAMPLES_PER_FRAME = 320
IGNORED = -100
AUDIO = -1


class AudioLlm(nn.Module):
    accepts_loss_kwargs = True  # so that Trainer divides by the targets of the whole step

    def __init__(self, plan: Plan, projector: nn.Module, adapters: dict[str, Tensor]) -> None:
        super().__init__()
        spec, lora, dtype = plan.stage.model, plan.record.lora, TORCH_DTYPES[plan.dtype]
        self.stack = spec.projector.stack
        self.encoder = hf.WhisperModel.from_pretrained(spec.encoder, dtype=dtype, use_kernels=False).encoder
        self.encoder.requires_grad_(False)
        self.projector = nn.Sequential(projector.hidden, nn.GELU(), projector.output)
        llm = hf.AutoModelForCausalLM.from_pretrained(
            spec.llm,
            dtype=dtype,
            device_map={"": cuda.torch_device(plan.device)},
            quantization_config=quantization_config(plan),
            use_kernels=False,
        )
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=lora.targets
        )
        self.llm = peft.get_peft_model(llm, config)
        for name, value in adapters.items():
            llm.get_parameter(name).data.copy_(value)

    def set_checkpointing(self, on: bool) -> None:
        if on:
            self.llm.activation_checkpointing_enable({"use_reentrant": False})
        else:
            self.llm.activation_checkpointing_disable()

    def forward(
        self, mels: Tensor, frames: Tensor, input_ids: Tensor, labels: Tensor, num_items_in_batch: Tensor | None = None
    ) -> dict[str, Tensor]:
        with torch.no_grad():
            encoded = self.encoder.eval()(mels.to(self.encoder.dtype)).last_hidden_state[:, : int(frames.max())]
            heard = torch.arange(encoded.shape[1], device=frames.device) < frames[:, None]
            encoded = nn.functional.pad(encoded * heard[..., None], (0, 0, 0, -encoded.shape[1] % self.stack))
        audio = self.projector(encoded.unflatten(1, (-1, self.stack)).flatten(2))[heard[:, :: self.stack]]
        text = self.llm.get_input_embeddings()(input_ids.clamp(min=0))
        inputs = text.masked_scatter((input_ids == AUDIO)[..., None], audio.to(text.dtype))
        # Padding on the right needs no mask, so the baseline can use the fastest kernel.
        output = self.llm(inputs_embeds=inputs, labels=labels, use_cache=False, num_items_in_batch=num_items_in_batch)
        return {"loss": output.loss}


def quantization_config(plan: Plan) -> hf.BitsAndBytesConfig | None:
    if plan.quantization == "nf4":
        nf4 = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": TORCH_DTYPES[plan.dtype]}
        return hf.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": value for key, value in nf4.items()})
    return hf.BitsAndBytesConfig(load_in_8bit=True) if plan.quantization == "int8" else None


class Collator:
    def __init__(self, encoder: hf.WhisperConfig) -> None:
        self._extractor = hf.WhisperFeatureExtractor(feature_size=encoder.num_mel_bins)
        self._window = encoder.max_source_positions * SAMPLES_PER_FRAME

    def __call__(self, rows: list[dict]) -> dict[str, Tensor]:
        waves = [read_clip(row["clip"]) for row in rows]
        mels = self._extractor(waves, sampling_rate=SAMPLE_RATE, max_length=self._window, return_tensors="pt")
        padded = {
            name: pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=filler)
            for name, filler in (("input_ids", 0), ("labels", IGNORED))
        }
        return {"mels": mels.input_features, "frames": torch.tensor([row["frames"] for row in rows]), **padded}


class Clock(hf.TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []
        self.losses: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, _: object, __: object, control: hf.TrainerControl, logs: dict, **___: object) -> None:
        if "loss" in logs:  # reading the loss has synchronized the device
            self.times.append(time.perf_counter())
            self.losses.append(logs["loss"])
            control.should_training_stop = len(self.losses) == self.steps


def rows_of(plan: Plan, opening: list[int], *, same_steps: bool) -> list[dict]:
    index, rows = Index(Path(plan.train_data.index)), []
    for positions in steps_of(plan.stage, index) if same_steps else [list(range(len(index)))]:
        step = []
        for example in index.take(positions):
            frames = math.ceil(example["samples"] / SAMPLES_PER_FRAME)
            (clip,), (given, response) = clips_of(example), example["pieces"]
            context = (
                opening + [AUDIO] * math.ceil(frames / plan.stage.model.projector.stack) + given[len(opening) + 1 :]
            )
            ids = {"input_ids": context + response, "labels": [IGNORED] * len(context) + response}
            step.append({"clip": clip, "frames": frames, **ids})
        rows += sorted(step, key=lambda row: -len(row["input_ids"])) if same_steps else step
    return rows


def starting_weights(plan: Plan, task: AudioLlmTask, *, with_adapters: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return lowres's initial projector and, if asked, its adapters.

    The adapters need the whole model built on the CPU, and do not change the first loss.
    """
    if with_adapters:
        start = task.build(plan.changed(encoder_cache=True), torch.device("cpu"))
        return start.projector, {name: value for name, value in start.llm.named_parameters() if value.requires_grad}
    width = hf.AutoConfig.from_pretrained(plan.stage.model.llm).hidden_size
    torch.manual_seed(plan.stage.seed)
    return task.builder.family.projector(width, weights=True), {}


def pass_seconds(model: AudioLlm, batch: dict[str, Tensor], plan: Plan) -> float:
    device, started = cuda.torch_device(plan.device), time.perf_counter()
    with autocast(device, plan.dtype):
        loss = model(**{name: value.to(device) for name, value in batch.items()})["loss"]
    loss.backward()
    model.projector[0].bias.grad.sum().item()  # waits for the device
    model.zero_grad()
    return time.perf_counter() - started


def fastest_way(model: AudioLlm, collate: Collator, rows: list[dict], plan: Plan, meter: Meter) -> tuple[int, bool]:
    """Time the largest micro-batch that fits with and without checkpointing, and return the faster setting."""
    longest, seconds = sorted(rows, key=lambda row: -len(row["input_ids"])), {}
    for checkpointing in (False, True):
        model.set_checkpointing(checkpointing)
        for size in (size for size in (32, 16, 8, 4, 2, 1) if plan.stage.batch_size % size == 0):
            batch = collate(longest[:size])
            with suppress(torch.OutOfMemoryError), meter.watching():
                pass_seconds(model, batch, plan)  # the first warms up
                seconds[size, checkpointing] = pass_seconds(model, batch, plan) / size
                break
            model.zero_grad()
            gc.collect()
    if not seconds:
        sys.exit("out of memory on one example, with checkpointing")
    return min(seconds, key=seconds.get)


def trainer_settings(plan: Plan, micro_batch: int) -> dict:
    return {
        "output_dir": str(plan.run.path / "trainer"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": plan.stage.batch_size // micro_batch,
        "num_train_epochs": 1,
        "learning_rate": plan.stage.learning_rate,
        "lr_scheduler_type": plan.stage.schedule,
        "max_grad_norm": plan.stage.max_grad_norm,
        "use_cpu": plan.device == "cpu",
        "bf16": plan.dtype == "bf16",
        "fp16": plan.dtype == "fp16",
        "dataloader_num_workers": 0 if plan.device == "cpu" else 4,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def train(trainer: hf.Trainer, steps: int, meter: Meter | None) -> dict:
    """Train for this many steps, and return the figures."""
    trainer.add_callback(clock := Clock(steps))
    with meter.watching() if meter else nullcontext() as reading:
        trainer.train()
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    batch_size = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
    return {
        "examples": min(len(trainer.train_dataset), len(clock.losses) * batch_size),
        "seconds": clock.times[-1] - clock.times[0],
        "losses": clock.losses,
        "step_seconds": [end - start for start, end in pairwise(clock.times)],
        "peak_bytes": reading and reading.peak,
        "above_weights": reading and reading.peak - weights,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--micro-batch", type=int, help="by default, the fastest that fits, perhaps checkpointed")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--same-steps", action="store_true", help="lowres's steps, each sorted by length")
    parser.add_argument("--own-adapters", action="store_true", help="peft's first values, not lowres's")
    parser.add_argument("--memory", action="store_true", help="count it, which slows a CPU down")
    given = parser.parse_args()
    silence_transformers()
    plan = read_stored(Plan, given.plan)
    stage, device = plan.stage, cuda.torch_device(plan.device)
    meter = make_meter(device)
    task = AudioLlmTask(stage, plan.record.lora)
    model = AudioLlm(plan, *starting_weights(plan, task, with_adapters=not given.own_adapters)).to(device).train()
    rows = rows_of(plan, task.builder.chat.before_audio, same_steps=given.same_steps)
    collate = Collator(model.encoder.config)
    micro_batch, checkpointing = (
        (given.micro_batch, False) if given.micro_batch else fastest_way(model, collate, rows, plan, meter)
    )
    model.set_checkpointing(checkpointing)
    pass_seconds(model, collate(rows[:micro_batch]), plan)  # warm-up, to match lowres's probe
    order = "sequential" if given.same_steps else "group_by_length"
    arguments = hf.TrainingArguments(**trainer_settings(plan, micro_batch), train_sampling_strategy=order)
    trainer = hf.Trainer(model, arguments, collate, rows)
    figures = train(trainer, given.steps, meter if given.memory else None)
    print(json.dumps(figures | {"micro_batch": micro_batch, "checkpointing": checkpointing}))


if __name__ == "__main__":
    main()
