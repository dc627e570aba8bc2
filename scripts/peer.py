"""Train a plan's model and data with LLaMA-Factory, in its own environment, for scripts/benchmark.py."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from llamafactory.train.tuner import run_exp
from transformers import TrainerCallback


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.losses: list[float] = []

    def on_train_begin(self, *_: object, model: Any, train_dataloader: Any, **__: object) -> None:
        model(**next(iter(train_dataloader))).loss.backward()  # warm-up, to match lowres's probe
        model.zero_grad()
        self.times.append(time.perf_counter())

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        if "loss" in logs:
            self.times.append(time.perf_counter())
            self.losses.append(logs["loss"])


def save_dataset(manifest: Path, folder: Path) -> int:
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    chats = [
        {
            "messages": [
                {"role": "user", "content": "<audio>" + row.get("prompt", "")},
                {"role": "assistant", "content": row["response"]},
            ],
            "audios": [str(manifest.parent / row["audio"])],
        }
        for row in rows
    ]
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    about = {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "audios": "audios"},
    }
    (folder / "rows.json").write_text(json.dumps(chats))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": about | {"tags": tags}}))
    return len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    given = parser.parse_args()
    plan, folder, clock = json.loads(given.plan.read_text()), given.plan.parent, Clock()
    stage, lora = plan["stage"], plan["record"]["lora"]
    rows = save_dataset(Path(stage["data"]["train"]), folder)
    del sys.argv[1:]
    settings = {
        "model_name_or_path": stage["model"]["pretrained"],
        "stage": "sft",
        "do_train": True,
        "template": "qwen2_audio",
        "dataset": "rows",
        "dataset_dir": str(folder),
        "cache_dir": str(folder / "cache"),
        "finetuning_type": "lora",
        "lora_rank": lora["rank"],
        "lora_alpha": int(lora["alpha"]),
        "lora_dropout": lora["dropout"],
        "lora_target": ",".join(lora["targets"]),
        "per_device_train_batch_size": given.micro_batch,
        "gradient_accumulation_steps": stage["batch_size"] // given.micro_batch,
        "max_steps": given.steps,
        "learning_rate": stage["learning_rate"],
        "lr_scheduler_type": stage["schedule"],
        "disable_gradient_checkpointing": True,
        "use_cpu": plan["device"] == "cpu",
        "bf16": plan["dtype"] == "bf16",
        "fp16": plan["dtype"] == "fp16",
        "dataloader_num_workers": 0 if plan["device"] == "cpu" else 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": str(folder / "peer"),
        "overwrite_output_dir": True,
    }
    run_exp(settings, [clock])
    examples = min(rows, len(clock.losses) * stage["batch_size"])
    print(
        json.dumps(
            {
                "examples": examples,
                "seconds": clock.times[-1] - clock.times[0],
                "losses": clock.losses,
                "above_weights": None,
            }
        )
    )


if __name__ == "__main__":
    main()
