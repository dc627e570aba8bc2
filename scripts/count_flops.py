"""Count the FLOPs of one 7B step on the meta device, for Trainer and peft and for lowres.

python -m scripts.count_flops DATA.jsonl [--group-by-audio]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.data.index import Example
from lowres.data.order import shares_of, shuffled_steps
from lowres.models.batches import AudioTextBatch, Clips
from lowres.models.pretrained import silence_transformers
from lowres.tasks.audio_llm.task import AudioLlmTask
from scripts.model_shapes import SHAPES, save_config, save_stage

META = torch.device("meta")
PLAIN = Settings(device="cpu")
LEAN = Settings(device="cpu", encoder_cache=True, packing=True)
BATCH, MICRO_BATCH = 32, 4


def task_of(folder: Path, encoder: Path | str, llm: Path | str, data: Path) -> AudioLlmTask:
    stage = load_stage(save_stage(folder / "stage.yaml", encoder, llm, data={"train": str(data.resolve())})).stage
    return AudioLlmTask(stage, stage.lora)


def batch_of(task: AudioLlmTask, opening: int, rows: list[Example], settings: Settings) -> AudioTextBatch:
    builder = task.builder
    owners = [row["group"] for row in rows] if settings.packing else list(range(len(rows)))
    samples = {owner: row["samples"] for owner, row in zip(owners, rows, strict=True)}
    frames = [builder.encoder.frames(count) for count in samples.values()]
    if settings.encoder_cache:
        clips = builder.clips_from_frames([torch.zeros(count, builder.encoder.width) for count in frames])
    else:
        clips = Clips(builder.encoder.dummy_features(len(rows), 1), list(samples.values()), frames)
    turns = [([list(samples).index(owner)], row["pieces"]) for owner, row in zip(owners, rows, strict=True)]
    return builder.batch(clips, opening, turns, settings).to(META)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--group-by-audio", action="store_true")
    given = parser.parse_args()
    silence_transformers()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The small models tokenize the data; only the shapes of the large models are used.
        small = task_of(folder, "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", given.data)
        shapes = (save_config(folder / model, SHAPES[model]) for model in ("whisper-large-v1", "Vicuna-7B"))
        large = task_of(folder, *shapes, given.data)
    index, opening = small.read("train").index, len(small.builder.chat.before_audio)
    rows = index.take(next(shuffled_steps(shares_of(index), BATCH, 0, index.groups if given.group_by_audio else None)))
    rows.sort(key=lambda row: small.builder.audio_tokens(row["samples"]) + sum(small.sizes(row)[1:]))

    model = large.build(PLAIN, META).train()
    with FlopCounterMode(display=False) as baseline:
        for start in range(0, len(rows), MICRO_BATCH):
            batch = batch_of(large, opening, rows[start : start + MICRO_BATCH], PLAIN)
            model.llm(inputs_embeds=model.embed(batch), use_cache=True).logits.sum().backward()
    with FlopCounterMode(display=False) as encoding:
        model.frozen(large.builder.encoder.dummy_features(1, 1).to(META), [1])
    model = large.build(LEAN, META).train()
    with FlopCounterMode(display=False) as lean:
        model(batch_of(large, opening, rows, LEAN)).backward()

    plain, warm = baseline.get_total_flops(), lean.get_total_flops()
    cold = warm + encoding.get_total_flops() * len({row["group"] for row in rows})
    for label, flops in {"Trainer and peft": plain, "lowres, cold cache": cold, "lowres, warm cache": warm}.items():
        print(f"{label}: {flops / len(rows) / 1e12:.2f} TFLOP a row, {1 - flops / plain:.0%} saved")


if __name__ == "__main__":
    main()
