"""Trace each pass of a built-in task once in a test session, since most tests plan the same few tiny models.

The first process that needs a trace makes it with the real tracer, and leaves it in a folder for the others. The
planner itself always runs. Only the tests' own process and forked ones take part.
"""

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path

from lowres.plan.trace_cache import TraceCache
from lowres.tasks.audio_llm.task import AudioLlmTask
from lowres.tasks.whisper.task import WhisperTask
from tests.support.forked import TRACES_VARIABLE
from tests.support.simulated_gpu import CARD_VARIABLE

# Every other key of a stage tells traces apart, and so will a new one. Models count by their files.
_NOT_IN_A_TRACE = dict.fromkeys(
    [
        *("output_dir", "init_from", "batch_size", "epochs", "max_steps", "save_steps", "save_minutes", "trackers"),
        *("learning_rate", "learning_rates", "warmup_steps", "schedule", "weight_decay", "max_grad_norm", "eval"),
    ],
    True,
) | {"data": {"train", "eval", "bad_rows", "prompt"}, "model": {"pretrained", "encoder", "llm"}}
_WEIGHTS = (".safetensors", ".bin")

_really_trace = TraceCache._new_trace


def install():
    TraceCache._new_trace = _trace_once


def _trace_once(cache, *request):
    folder = os.environ.get(TRACES_VARIABLE)
    if not (folder and (model := _describe(cache.task))):
        return _really_trace(cache, *request)
    key = repr([model, request, os.environ.get(CARD_VARIABLE)])
    file = Path(folder, hashlib.sha256(key.encode()).hexdigest())
    with suppress(OSError, EOFError, pickle.UnpicklingError):  # it is missing, or another process is writing it
        return pickle.loads(file.read_bytes())
    trace = _really_trace(cache, *request)
    with suppress(OSError):  # a test may have filled the disk
        file.write_bytes(pickle.dumps(trace))
    return trace


def _describe(task):
    """All that a trace takes from the task. None for a user's task or a model of the Hub, which are always traced."""
    if type(task) not in (AudioLlmTask, WhisperTask):
        return None
    folders = {key: Path(name) for key, name in task._stage.model.sources.items()}
    if not all(folder.is_absolute() and folder.is_dir() for folder in folders.values()):
        return None
    files = [
        (key, path.name, hashlib.sha256(path.read_bytes()).hexdigest())
        for key, folder in folders.items()
        for path in sorted(folder.iterdir())
        if path.is_file() and path.suffix not in _WEIGHTS
    ]
    return task._stage.model_dump(exclude=_NOT_IN_A_TRACE), task.options.recorded, files
