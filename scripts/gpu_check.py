"""Train 7B-sized plans under each profile's memory limit, and set the predicted peaks beside the measured ones.

Runs offline on any CUDA machine, with random weights, for which it needs 17 GB of temporary disk. A case that the
machine cannot hold is skipped, and none is started that could end after 8 minutes. Exits with 1 if a case failed.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lowres.config.loading import load_profile, load_stage
from lowres.config.sizes import format_bytes
from lowres.engines import cuda
from lowres.errors import LowresError
from lowres.launch.configs import prepare_launch
from lowres.launch.preflight import require_machine
from lowres.launch.stages import plan_stages
from lowres.launch.workers import run_workers
from lowres.models.pretrained import quieten_transformers
from lowres.plan.hardware import Hardware
from lowres.plan.plan import Plan
from scripts.model_shapes import SHAPES, llama, save_random_model, save_rows, save_stage, whisper

SECONDS_ALLOWED = 8 * 60
EXAMPLES_FOR_EACH_DEVICE = 32
# The most unlike come first, in case time runs out.
CASES = [
    "1x24g",
    "1x8g",
    "4x24g",
    "2x32g-v100",
    "4x16g-v100",
    "1x32g-v100",
    "1x24g zero_stage=3",
    "1x16g quantization=int8",
    "1x48g",
    "1x24g zero_stage=2 offload=optimizer",
    "1x80g",
    "1x16g",
]
TOY_CASES = ["cpu memory=24MiB", "cpu memory=24MiB devices=2 zero_stage=3", "1x80g"]


def save_inputs(folder: Path, models: Path, toy: bool) -> Path:
    if toy:
        shapes = (
            whisper(32, 2, 2, max_source_positions=100, vocab_size=8, pad_token_id=0),
            llama(128, 256, 4, 4, 4, 500),
        )
        dtype, device, seconds, tokens = torch.float32, "cpu", 2, 24
    else:
        shapes = SHAPES["whisper-large-v1"], SHAPES["Vicuna-7B"]
        dtype, device, seconds, tokens = torch.float16, "cuda", 10, 108
    encoder, llm = (models / shape["model_type"] for shape in shapes)
    if not (llm / "tokenizer.json").exists():  # which is written last
        for path, shape in zip((encoder, llm), shapes, strict=True):
            save_random_model(path, shape, dtype, device)
    torch.cuda.empty_cache()
    data = {"train": str(save_rows(folder, 8 * EXAMPLES_FOR_EACH_DEVICE, seconds, tokens)), "max_seconds": seconds}
    return save_stage(folder / "stage.yaml", encoder, llm, data=data, max_steps=3)


def run_case(stage: Path, case: str) -> dict:
    name, *settings = case.split()
    source = load_profile(name, [f"profile.{setting}" for setting in settings])
    try:
        require_machine(source)
    except LowresError as error:
        return {"outcome": f"skipped: {error.problem}"}
    overrides = [f"output_dir={stage.parent / case}", f"batch_size={EXAMPLES_FOR_EACH_DEVICE * source.profile.devices}"]
    plan = plan_stages([load_stage(stage, overrides)], source, rehearse=False, dry_run=False)[0].plan
    result = {"plan": plan.summary, "predicted_bytes": plan.memory.phases["training"]}
    if not plan.fits:
        return result | {"outcome": "skipped: the plan does not fit"}
    hardware = Hardware.of(source.profile)
    os.environ["LOWRES_MEMORY_CAP"] = f"{(hardware.memory_bytes - hardware.context_bytes) // 1024}KiB"
    launch = prepare_launch(plan, plan.run.path)
    launch.write()
    try:
        if run_workers(launch):
            return result | {"outcome": "FAILED"}  # out of memory
    except LowresError as error:
        if error.exit_code > 128:
            raise
        return result | {"outcome": "FAILED"}
    return result | measurements(plan)


def measurements(plan: Plan) -> dict:
    lines = [json.loads(line) for line in plan.run.metrics.read_text().splitlines()]
    events = {line["event"]: line for line in lines if "event" in line}
    warm = [line for line in lines if "loss" in line][1:]
    return {
        "outcome": "ran, with a lower budget" if events.keys() & {"budget", "oom"} else "ran",
        "events": [line for line in lines if line.get("event") in ("cache", "probe", "budget", "oom")],
        "measured_bytes": events["memory"]["measured_bytes"],
        "reserved_bytes": events["memory"]["reserved_bytes"],
        "samples_per_second": sum(line["examples"] for line in warm) / sum(line["seconds"] for line in warm),
    }


def table_row(result: dict) -> str:
    sizes = [result.get(f"{kind}_bytes") for kind in ("predicted", "measured", "reserved")]
    ran = "measured_bytes" in result
    cells = [
        result["case"],
        result.get("plan", ""),
        *(format_bytes(size) if size else "" for size in sizes),
        f"{sizes[0] / sizes[1] - 1:+.1%}" if ran else "",
        f"{result['samples_per_second']:.1f}" if ran else "",
        result["outcome"],
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help='such as "1x24g zero_stage=3"; by default, all')
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, to test this script")
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--models", type=Path, help="keep the random models in this folder, for another run")
    arguments = parser.parse_args()
    started, longest = time.monotonic(), 0.0
    gpus = [gpu.name for gpu in cuda.visible_gpus()]
    if not gpus and not arguments.toy:
        parser.error("torch sees no GPU; --toy runs on the CPU")
    quieten_transformers()
    report = {"gpus": gpus, "torch": torch.__version__, "toy": arguments.toy, "cases": []}
    print("| Case | Plan | Predicted | Measured | Reserved | Error | Samples/s | Outcome |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # these clips' frames are of no use afterwards
        stage = save_inputs(Path(folder), (arguments.models or Path(folder)).absolute(), arguments.toy)
        for case in arguments.cases or (TOY_CASES if arguments.toy else CASES):
            now = time.monotonic()
            in_time = now - started + 1.25 * longest < SECONDS_ALLOWED
            result = {"case": case} | (run_case(stage, case) if in_time else {"outcome": "skipped: out of time"})
            longest = max(longest, time.monotonic() - now)
            report["cases"].append(result)
            arguments.out.write_text(json.dumps(report, indent=2) + "\n")
            print(table_row(result), flush=True)
    sys.exit(any(result["outcome"] == "FAILED" for result in report["cases"]))


if __name__ == "__main__":
    main()
