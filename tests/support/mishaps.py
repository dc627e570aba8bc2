"""A task that costs next to nothing, and whose workers meet a mishap at a chosen moment."""

import json
import math
import os
import signal
import time
import traceback
from pathlib import Path

import torch

import lowres
from lowres.run.rank_status import FOLDER_VARIABLE
from tests.support.project import final_weights, log_lines

POINTS = [number / 8 for number in range(1, 9)]
STEPS, RATE = 4, 0.5
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def mishap(what, place="loss", *, step=None, rank=None, over=0):
    """The variables under which workers meet it, in a method of the task, on batches of more than `over` examples."""
    return {"MISHAP": json.dumps({"what": what, "place": place, "step": step, "rank": rank, "over": over})}


class Pause:
    """Holds the workers in a step, so that a test can act at a known moment. It needs no output, and no disk space."""

    def __init__(self, folder):
        self._reached, self._ended = folder / "pause-reached", folder / "pause-ended"

    def at(self, step, then=None):
        return mishap(["pause", str(self._reached), str(self._ended), then], step=step)

    def reached(self):
        return self._reached.exists()

    def end(self):
        self._ended.touch()


def in_workers(folder, code):
    """The variables under which `accelerate launch` and the workers run this code first, whatever their task."""
    start_up = f"import os\nif {FOLDER_VARIABLE!r} in os.environ:\n    exec({code!r}, {{}})\n"
    (folder / "sitecustomize.py").write_text(start_up)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def line_stage(project, name="stage", **changes):
    """Every step has all the points."""
    (points := project.folder / "points.txt").write_text("\n".join(map(str, POINTS)))
    values = {
        "task": f"{Path(__file__).with_suffix('')}:Line",
        "data": {"train": str(points), "eval": str(points)},
        "batch_size": len(POINTS),
        "max_steps": STEPS,
        "learning_rate": RATE,
        "schedule": "constant",
        "max_grad_norm": 0,
        "output_dir": f"runs/{name}",
    }
    (path := project.folder / f"{name}.yaml").write_text(json.dumps(values | changes))
    return path


def assert_learnt_the_line(run, updates=STEPS, rtol=1e-5):
    """As SGD does, with each point counted once in each update."""
    slope = 2 * (1 - (1 - RATE * 2 * sum(x * x for x in POINTS) / len(POINTS)) ** updates)
    torch.testing.assert_close(final_weights(run), {"weight": torch.full((4, 1), slope)}, rtol=rtol, atol=0)
    assert [line["step"] for line in log_lines(run)] == list(range(1, STEPS + 1))


class Line(lowres.Task):
    """Learns y = 2x, four times over."""

    def build(self):
        model = torch.nn.Linear(1, 4 * _meet("build"), bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def examples(self, path):
        return [{"x": float(text)} for text in path.read_text().split()]

    def sizes(self, example):
        return (1,)

    def collate(self, examples):
        return torch.tensor([[example["x"]] for example in examples])

    def dummy_batch(self, sizes, count):
        return torch.ones(count, 1)

    def loss(self, model, batch):
        errors = model(batch.to(model.weight.dtype)).float() - 2 * batch
        return errors.square().sum() * _meet("loss", len(errors))

    def metrics(self, model, batch):
        _meet("metrics", len(batch))
        return {}


def _meet(place, examples=1):
    """Gives a factor for the loss, or for the model's width."""
    if not {"MISHAP", FOLDER_VARIABLE} <= os.environ.keys():
        return 1
    given, rank = json.loads(os.environ["MISHAP"]), int(os.environ.get("RANK", 0))
    # A task is not told the step, but the worker's `main` has what it tells the launcher.
    *_, control = (frame.f_locals["control"] for frame, _ in traceback.walk_stack(None) if "control" in frame.f_locals)
    step = control._status.step
    now = {"place": place, "step": step, "rank": rank}
    if examples <= given["over"] or any(given[key] not in (None, now[key]) for key in now):
        return 1
    return _happen(given["what"])


def _happen(what):
    match what:
        case ["pause", reached, ended, then]:
            Path(reached).touch()
            while not Path(ended).exists():
                time.sleep(0.01)
            return _happen(then) if then else 1
        case "print":
            print("more than a pipe holds " * 10_000)
        case "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        case "cublas":
            raise RuntimeError(CUBLAS)
        case "crash":
            raise ValueError("the task's own fault")
        case "hang":
            print("hanging", flush=True)
            time.sleep(600)
        case "SIGKILL" | "SIGTERM" as name:
            os.kill(os.getpid(), signal.Signals[name])
        case factor:
            return {"nan": math.nan, "overflow": 1e6, "wider": 2}[factor]
    return 1
