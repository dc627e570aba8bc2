"""The points at which the host would wait for a GPU. Inside a pass they are errors."""

import sys
import traceback
from collections import Counter

import torch

from tests.support.simulated_gpu.streams import TIMELINE

# By file and function, the waits inside a pass that lowres cannot remove. docs/speed.md lists them for users.
UNAVOIDABLE = {
    ("bitsandbytes/functional.py", "int8_vectorwise_quant"),  # it asks which columns hold outliers
    ("torch/nn/functional.py", "ctc_loss"),  # it copies the lengths to the device
    ("transformers/masking_utils.py", "find_packed_sequence_indices"),  # once a pass, for rows that are not packed
    ("lowres/engines/streaming.py", "_copy_in_turn"),  # only if overlapped copies have failed their check
    ("lowres/tasks/user/front_end.py", "forward"),  # it may leave the device, or be stock Mimi; once for each clip
}
# The CTC recipe runs the stock wav2vec 2.0 encoder, which asks once a pass whether any frame is padding.
_STOCK_CTC_MASK = ("ctc_task.py", "listen"), ("transformers/masking_utils.py", "_ignore_bidirectional_mask_sdpa")
_PASSES = {("torch/nn/modules/module.py", "_call_impl"), ("lowres/train/step.py", "forward_backward")}
# These decode text, for which they need the values.
_DECODING = {
    ("lowres/models/causal_lm.py", "_answer"),
    ("lowres/models/whisper/decoding.py", "transcribe"),
    ("_task.py", "metrics"),
    ("lowres/inference/task.py", "_answer"),
}

counts = Counter()
_unreported = []


class WaitInPassError(AssertionError):
    pass


def wait(operation):
    calls, frame = [], sys._getframe()
    while frame := frame.f_back:
        calls.append((frame.f_code.co_filename, frame.f_code.co_name))

    def inside(functions):
        return any(path.endswith(file) and name == own for path, name in calls for file, own in functions)

    counts[operation] += 1
    TIMELINE.finish(TIMELINE.launched)
    in_pass = inside(_PASSES) or _in_backward()
    if in_pass and not inside(UNAVOIDABLE | _DECODING) and not all(inside([call]) for call in _STOCK_CTC_MASK):
        where = "".join(traceback.format_stack(limit=12))
        _unreported.append(WaitInPassError(f"`{operation}` waits for the device inside a pass:\n{where}"))
        report()


def report():
    """An error from Python inside a backward pass would abort the process, so it is raised at the next operation."""
    if _unreported and not _in_backward():
        first, _unreported[:] = _unreported[0], []
        raise first


def _in_backward():
    return torch._C._current_graph_task_id() != -1
