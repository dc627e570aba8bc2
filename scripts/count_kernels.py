"""Measure the host's cost for one LLM layer in a training pass: kernel launches, device synchronizations and time.

    python -m scripts.count_kernels

Launches and waits are counted on the tests' simulated GPU, where every operation but a view is one launch. Times are
from the CPU, in a layer so narrow that its arithmetic takes almost none; only their ratios carry over to a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf

from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.device import cuda
from lowres.device.precision import TORCH_DTYPES, autocast
from lowres.models.chat import AUDIO
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import silence_transformers
from scripts.model_shapes import llama, save_random_model, save_stage, whisper
from tests.support import simulated_gpu

CARDS = {"a100-80g": "bf16", "v100-32g": "fp16"}
ROWS, OPENING = 16, 5
CHECKPOINTING = {
    "": {},
    ", checkpointed": {"gradient_checkpointing": 1.0},
    ", selective": {"selective_checkpointing": True},
}


class Workload:
    """A Llama with LoRA on q and v, and 16 rows that share a prefix. The longest is five times the shortest."""

    def __init__(self, folder: Path, layers: int, key_heads: int, longest: int = 200, width: int = 32) -> None:
        folder = folder / f"{layers}-{key_heads}"
        encoder = save_random_model(folder / "encoder", whisper(8, 1, 1, vocab_size=8, pad_token_id=0))
        llm = save_random_model(folder / "llm", llama(width, 2 * width, layers, 4, key_heads, 64))
        self._stage = load_stage(
            save_stage(folder / "stage.yaml", encoder, llm, data={"train": "unread"}, lora={"dropout": 0.0}),
            need_data=False,
        ).stage
        self._lengths = np.linspace(longest / 5, longest, ROWS).round().astype(int).tolist()

    def stock(self, settings: Settings) -> Callable[[], None]:
        """Return a pass of the unmodified model, right-padded with no mask, which is its fastest path."""
        device, dtype = cuda.torch_device(settings.device), TORCH_DTYPES[settings.dtype]
        llm = hf.AutoModelForCausalLM.from_pretrained(self._stage.model.llm, dtype=dtype, use_kernels=False)
        if settings.gradient_checkpointing:
            llm.activation_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(llm, peft.LoraConfig(r=self._stage.lora.rank)).to(device).train()
        inputs = torch.randn(ROWS, max(self._lengths), llm.config.hidden_size).to(device, dtype).requires_grad_()
        return _one_pass(model, lambda: model(inputs_embeds=inputs, use_cache=False).logits.sum(), settings)

    def packed(self, settings: Settings) -> Callable[[], None]:
        builder, device = ModelBuilder(self._stage.model, self._stage.lora), cuda.torch_device(settings.device)
        model = builder.build(settings, self._stage.train, 0, device).to(device).train()
        text = [length - OPENING - 1 for length in self._lengths]
        rows = [([row], [[2] * OPENING + [AUDIO], [3] * tokens]) for row, tokens in enumerate(text)]
        batch = builder.batch(builder.dummy_clips(ROWS, 320, settings), OPENING, rows, settings)
        return _one_pass(model, lambda: model(batch.to(device)), settings)


def _one_pass(model: torch.nn.Module, loss: Callable[[], torch.Tensor], settings: Settings) -> Callable[[], None]:
    def run() -> None:
        model.zero_grad()
        with cuda.cudnn_settings():
            with autocast(cuda.torch_device(settings.device), settings.dtype):
                total = loss()
            total.backward()

    return run


def cases(workload: Workload, settings: Settings) -> dict[str, Callable[[], None]]:
    settings = settings.changed(packing=True, encoder_cache=True)
    ways = {name: settings.changed(**changes) for name, changes in CHECKPOINTING.items()}
    stock = {f"stock{name}": workload.stock(way) for name, way in ways.items() if not way.selective_checkpointing}
    return stock | {f"packed{name}": workload.packed(way) for name, way in ways.items()}


def counts(folder: Path, dtype: str, key_heads: int) -> dict[str, dict[str, int]]:
    """Count one layer's launches, as 3 layers minus 2, and a pass's waits. Needs the simulated GPU."""
    from tests.support.simulated_gpu import operations, waits

    settings, found = Settings(device="cuda", dtype=dtype).for_gpus(cuda.visible_gpus()), {}
    for layers, sign in ((2, -1), (3, 1)):
        for name, run in cases(Workload(folder, layers, key_heads), settings).items():
            operations.kernels.clear()
            waits.counts.clear()
            run()
            launches = found.get(name, {}).get("launches", 0) + sign * operations.kernels.total()
            found[name] = {"launches": launches, "waits": waits.counts.total()}
    return found


def counts_on(card: str, folder: Path) -> dict[str, dict[str, dict[str, int]]]:
    command = [sys.executable, "-m", "scripts.count_kernels", "--dtype", CARDS[card], "--folder", str(folder)]
    environment = os.environ | simulated_gpu.environment(card, folder)
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def host_milliseconds(folder: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    settings, fastest = Settings(device="cpu"), {}
    for layers in (2, 10):
        for name, run in cases(Workload(folder, layers, 4, longest=40, width=8), settings).items():
            times = []
            for _ in range(30):
                started = time.perf_counter()
                run()
                times.append(time.perf_counter() - started)
            fastest[name] = min(times) - fastest.get(name, 0)
    return {name: 1000 * seconds / 8 for name, seconds in fastest.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    silence_transformers()
    if given.dtype:
        kinds = {"ungrouped": 4, "grouped": 2}
        print(json.dumps({name: counts(given.folder, given.dtype, heads) for name, heads in kinds.items()}))
        return
    with tempfile.TemporaryDirectory() as folder:
        print("| Card | Heads | Case | Launches a layer | Over stock | Waits a pass |\n" + "|---" * 6 + "|")
        for card in CARDS:
            for heads, found in counts_on(card, Path(folder)).items():
                for name, own in found.items():
                    stock = found["stock, checkpointed" if "," in name else "stock"]["launches"]
                    cells = card, heads, name, own["launches"], f"{own['launches'] / stock:.2f}", own["waits"]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)
        print("\n| Case | Host ms a layer |\n|---|---|")
        for name, milliseconds in host_milliseconds(Path(folder)).items():
            print(f"| {name} | {milliseconds:.2f} |")


if __name__ == "__main__":
    main()
