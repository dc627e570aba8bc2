"""The Whisper benchmark's baseline: a plan's stage as Seq2SeqTrainer and peft would run it. Prints its figures as JSON.

From lowres it takes only what makes the work the same: the labels, the adapters' first values, and each step's rows.
The features are computed before the clock starts, as `datasets.map` would.
"""

import argparse
import json
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lowres.data.audio import SAMPLE_RATE, read_clip
from lowres.data.examples import clips_of
from lowres.data.index import Index
from lowres.data.order import steps_of
from lowres.device import cuda
from lowres.device.meters import make_meter
from lowres.device.precision import TORCH_DTYPES, autocast
from lowres.models.pretrained import silence_transformers
from lowres.plan.plan import Plan
from lowres.run.folder import read_stored
from lowres.tasks.registry import reopen_task
from scripts.baseline import IGNORED, SAMPLES_PER_FRAME, train, trainer_settings


def stock_model(plan: Plan) -> nn.Module:
    own = reopen_task(plan.stage, plan.record).build(plan.changed(layer_streaming=0), torch.device("cpu"))
    adapters = {f"model.{name}": value for name, value in own.named_parameters() if value.requires_grad}
    model = hf.WhisperForConditionalGeneration.from_pretrained(
        plan.stage.model.pretrained, dtype=TORCH_DTYPES[plan.dtype], use_kernels=False, use_cache=False
    )
    lora, targets = plan.record.lora, {name.partition(".lora_")[0] for name in adapters}
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
    adapted = peft.get_peft_model(model, config)
    for name, value in adapters.items():
        model.get_parameter(name).data.copy_(value)
    return adapted


def rows_of(plan: Plan, config: hf.WhisperConfig, steps: int) -> list[dict[str, Tensor]]:
    index, extractor = Index(Path(plan.train_data.index)), hf.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
    options = {"sampling_rate": SAMPLE_RATE, "max_length": config.max_source_positions * SAMPLES_PER_FRAME}
    rows = []
    for _, positions in zip(range(steps), steps_of(plan.stage, index), strict=False):
        for example in sorted(index.take(positions), key=lambda example: -example["targets"]):
            mels = extractor(read_clip(clips_of(example)[0]), return_tensors="pt", **options).input_features[0]
            start, labels = example["pieces"]
            ids = {"decoder_input_ids": torch.tensor(start + labels[:-1]), "labels": torch.tensor(labels)}
            rows.append({"input_features": mels.to(TORCH_DTYPES[plan.dtype]), **ids})
    return rows


def collate(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    fillers = {"input_features": 0, "decoder_input_ids": 0, "labels": IGNORED}
    return {name: pad_sequence([row[name] for row in rows], True, filler) for name, filler in fillers.items()}


def mean_over_the_step(output: hf.utils.ModelOutput, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
    """Whisper's own loss is a mean over the micro-batch, so the step's would depend on its size."""
    summed = nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return summed / num_items_in_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--memory", action="store_true", help="count it, which slows a CPU down")
    given = parser.parse_args()
    silence_transformers()
    plan = read_stored(Plan, given.plan)
    device = cuda.torch_device(plan.device)
    meter = make_meter(device)
    model = stock_model(plan).to(device).train()
    rows = rows_of(plan, model.config, given.steps)
    with autocast(device, plan.dtype):  # a warm-up, to match lowres's probe
        loss = model(**{name: value.to(device) for name, value in collate(rows[: given.micro_batch]).items()}).loss
    loss.backward()
    model.zero_grad()
    settings = trainer_settings(plan, given.micro_batch) | {"label_names": ["labels"]}
    arguments = hf.Seq2SeqTrainingArguments(**settings, train_sampling_strategy="sequential")
    trainer = hf.Seq2SeqTrainer(model, arguments, collate, rows, compute_loss_func=mean_over_the_step)
    print(json.dumps(train(trainer, given.steps, meter if given.memory else None)))


if __name__ == "__main__":
    main()
