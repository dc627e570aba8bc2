"""Print the tables of docs/memory.md, except the sweep's, and the dry-run table of docs/benchmarks.md.

python -m scripts.memory_tables [published] [fits] [recipes] [families] [whisper] [int8] [speed]
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from lowres.config.loading import known_profiles, load_profile, load_stage
from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes
from lowres.files import locations
from lowres.launch.planning import plan_on_profiles
from lowres.libraries import built_in_kernels_only
from lowres.models.pretrained import silence_transformers
from lowres.plan.explain import duration, micro_batches
from lowres.plan.plan import Plan
from scripts.model_shapes import SHAPES, save_config, save_stage
from scripts.released_shapes import RELEASED
from tests.support.activations import activation_bytes

LOWRES = [sys.executable, "-m", "lowres"]


def lowres(*arguments: object) -> str:
    return subprocess.run([*LOWRES, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


def stage_for(folder: Path, llm: str) -> Path:
    models = [save_config(folder / name, SHAPES[name]) for name in ("whisper-large-v1", llm)]
    data = {"train": "unread.jsonl", "max_seconds": 10, "max_tokens": 108}
    return save_stage(folder / f"{llm}.yaml", *models, data=data, batch_size=256)


def published(folder: Path) -> None:
    print("| Run | Measured | Estimated | Error |\n|---|---|---|---|")
    with Path(__file__).with_name("published_peaks.csv").open() as file:
        for row in csv.DictReader(file):
            model = save_config(folder / row["model"], SHAPES[row["model"]])
            peak = json.loads(lowres("estimate", model, *row["flags"].split(), "--gpu", row["gpu"], "--json"))[
                "peak_bytes"
            ]
            measured = int(row["allocated_bytes"])
            sizes = f"{measured / 2**30:.2f} GiB | {peak / 2**30:.2f} GiB"
            print(f"| {row['model']}, {row['name']} | {sizes} | {peak / measured - 1:+.1%} |", flush=True)


def fits(folder: Path) -> None:
    """Also check that no plan is slower than without streaming, unless streaming makes it exact."""
    silence_transformers()
    llms, names = ("Vicuna-7B", "Llama-13B", "Llama-2-70B"), [name for name in known_profiles() if name != "cpu"]
    names.sort(key=lambda name: (name[0], load_profile(name).profile.memory_bytes))
    ways = [], ["profile.layer_streaming=false"]
    sources = [load_profile(name, ["profile.host_memory=64GiB", *way]) for name in names for way in ways]
    files = [load_stage(stage_for(folder, llm), need_data=False) for llm in llms]
    columns = [plan_on_profiles(file, sources, no_data=True, hours=100) for file in files]
    print(f"| Profile | {' | '.join(llms)} |\n" + "|---" * 4 + "|")
    for name, *plans in zip(names, *(column[::2] for column in columns), strict=True):
        print(f"| `{name}` | {' | '.join(map(cell, plans))} |")
    pairs = [pair for column in columns for pair in zip(column[::2], column[1::2], strict=True) if pair[1].fits]
    slower = [(own, plain) for own, plain in pairs if not own.fits or own.time.seconds > plain.time.seconds]
    exact = [own for own, plain in slower if own.fits and own.quantization == "none" != plain.quantization]
    print(
        f"\n{len(pairs)} fit without streaming. With it, {len(slower)} are slower, of which {len(exact)} become exact."
    )


def cell(plan: Plan) -> str:
    if not plan.fits:
        return f"no: needs {format_bytes(plan.memory.required_bytes)}"
    words = [
        plan.quantization if plan.quantization != "none" else "",
        plan.engine if plan.zero_stage else "",
        f"{plan.layer_streaming:.0%} streamed" if plan.layer_streaming else "",
        f"{plan.memory.host_bytes / 2**30:.0f} GiB of host" if plan.layer_streaming else "",
        duration(plan.time) if plan.time.seconds else "",
    ]
    return ", ".join(filter(None, [micro_batches(plan), *words]))


def recipes(folder: Path) -> None:
    profiles = "1x8g", "1x24g", "4x24g", "1x32g-v100", "2x32g-v100"
    print(f"| Stage | Trains | {' | '.join(f'`{name}`' for name in profiles)} |\n" + "|---" * (2 + len(profiles)) + "|")
    silence_transformers()
    for stage in (
        path for name in ("ltu-as", "ltu") for path in sorted(locations.shipped("recipes").glob(f"{name}/stage*"))
    ):
        models = {"llm": "Vicuna-7B"} | ({"encoder": "whisper-large-v1"} if stage.parent.name == "ltu-as" else {})
        keys = [f"model.{key}={save_config(folder / name, SHAPES[name])}" for key, name in models.items()]
        plans = plan_on_profiles(load_stage(stage, keys, need_data=False), [*map(load_profile, profiles)], no_data=True)
        cells = map(cell, plans)
        print(
            f"| {stage.parent.name} {stage.stem[-1]} | {plans[0].parameters.trainable:,} | {' | '.join(cells)} |",
            flush=True,
        )


def families(folder: Path) -> None:
    profiles = "1x4g", "1x8g", "1x16g", "1x24g"
    print(
        f"| Model | Parameters loaded | {' | '.join(f'`{name}`' for name in profiles)} |\n"
        + "|---" * (2 + len(profiles))
        + "|"
    )
    silence_transformers()
    sources = [load_profile(name, ["profile.host_memory=64GiB"]) for name in profiles]
    for name, shape in RELEASED.items():
        keys = [f"model.pretrained={save_config(folder / name, shape)}"]
        stage = load_stage(locations.shipped("recipes") / "qwen2-audio" / "stage1.yaml", keys, need_data=False)
        plans = plan_on_profiles(stage, sources, no_data=True)
        print(f"| {name} | {plans[0].parameters.total / 1e9:.1f}B | {' | '.join(map(cell, plans))} |", flush=True)


def whisper_stage(folder: Path, model: str, way: str) -> Path:
    """Write a stage that extends the recipe's: LoRA on the `decoder`, `lora` on both parts, or `full` tuning."""
    recipe = locations.shipped("recipes") / "whisper" / f"stage{1 if way == 'decoder' else 2}.yaml"
    keys = {"extends": str(recipe), "model": {"pretrained": str(save_config(folder / model, SHAPES[model]))}}
    keys |= {"init_from": None} | ({"encoder_lora": None} if way == "full" else {})
    (path := folder / f"{model}-{way}.yaml").write_text(json.dumps(keys))
    return path


def whisper(folder: Path) -> None:
    profiles = "1x4g", "1x8g", "1x16g", "1x24g"
    print(f"| Model | Trains | {' | '.join(f'`{name}`' for name in profiles)} |\n" + "|---" * (2 + len(profiles)) + "|")
    silence_transformers()
    for model, way in product(("whisper-small", "whisper-large-v3"), ("decoder", "lora", "full")):
        keys = ["profile.host_memory=64GiB", f"profile.tuning={'full' if way == 'full' else 'lora'}"]
        sources = [load_profile(name, keys) for name in profiles]
        stage = load_stage(whisper_stage(folder, model, way), need_data=False)
        plans = plan_on_profiles(stage, sources, no_data=True)
        print(
            f"| {model} | {stage.stage.trained_parts(plans[0].tuning)} | {' | '.join(map(cell, plans))} |", flush=True
        )


def int8(folder: Path) -> None:
    def planned(quantization: str) -> int:
        settings = f"quantization={quantization}", "gradient_checkpointing=true", "micro_batch_size=16"
        flags = [f"--set=profile.{setting}" for setting in settings]
        stage = stage_for(folder, "Vicuna-7B")
        plan = json.loads(lowres("launch", "--profile", "1x80g", stage, "--dry-run", "--no-data", "--json", *flags))
        return plan["memory"]["parts"]["activations"]

    names = "int8", "nf4"
    silence_transformers()
    with built_in_kernels_only():
        measured = list(activation_bytes(folder, Settings(device="cpu"), names))
    rows = {"Planned": list(map(planned, names)), "Measured": measured}
    print("| Activations | int8 | NF4 | int8 over NF4 |\n|---|---|---|---|")
    for name, (own, nf4) in rows.items():
        print(f"| {name} | {format_bytes(own)} | {format_bytes(nf4)} | {own / nf4:.2f} |")


def speed(folder: Path) -> None:
    print("| Dry run of 7B on 4x24g | Seconds | Peak resident memory |\n|---|---|---|")
    command = [*LOWRES, "launch", "--profile", "4x24g", stage_for(folder, "Vicuna-7B"), "--dry-run", "--no-data"]
    for name in ("First", "Repeated"):
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"the dry run failed: {command}")
        print(f"| {name} | {time.perf_counter() - started:.1f} | {format_bytes(usage.ru_maxrss * 1024)} |")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (published, fits, recipes, families, whisper, int8, speed)}
    for chosen in sys.argv[1:] or tables:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            tables[chosen](Path(scratch))
