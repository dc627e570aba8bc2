"""The trained model of a user's task, which generates and exports through the task's own methods."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.audio import SAMPLE_RATE, Clip, read_clip, samples_at
from lowres.data.decoders import AudioError
from lowres.data.rows import BadRowError
from lowres.device import cuda
from lowres.device.seeding import seed_from
from lowres.errors import ExitCode, LowresError, first_few
from lowres.files.locations import shown
from lowres.inference.questions import Audio, Question, Sound, is_list, question_of
from lowres.run.base_models import local_contents
from lowres.run.lineage import require_match
from lowres.run.saved_model import SavedModel
from lowres.tasks.front_end_cache import naming_clip
from lowres.tasks.protocol import changed_by_training
from lowres.tasks.user.base import Task, defines, front_end_of
from lowres.tasks.user.data import count_frames
from lowres.tasks.user.front_end import build_front_end
from lowres.tasks.user.loading import locating_task_errors, make_task
from lowres.tasks.user.model import Builder

Generated = str | float | Sound
_CPU = torch.device("cpu")


def export_task(saved: SavedModel, stage: Stage, folder: Path, kind: str) -> None:
    with locating_task_errors(stage):
        task = make_task(stage)
        if not (task.export_formats and defines(task, "export")):
            fix = f"give it `export` and `export_formats`, or load {shown(saved.run.weights)} as docs/tasks.md shows"
            raise LowresError(f"the task `{saved.record.task}` has no export", fix=fix)
        if kind not in task.export_formats:
            fix = "pass " + " or ".join(f"--format {it}" for it in task.export_formats)
            raise LowresError(f"the task `{saved.record.task}` does not export to {kind}", fix=fix)
        task.export(_trained_model(task, stage, saved), folder, kind)
    if not any(folder.iterdir()):
        raise LowresError("the task's `export` wrote nothing", fix="write its files into the `folder` that it is given")
    for path in folder.rglob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves them readable by the owner alone


class TrainedTask:
    """Runs a task's `generate` in fp32, one clip at a time. `lowres.load` returns one for the run of a task."""

    def __init__(self, saved: SavedModel, stage: Stage, note: Callable[[str], None], *, cpu: bool) -> None:
        if not cpu and (mismatch := cuda.unusable_gpu()):
            note(mismatch.warning)
        self._stage = stage
        self._device = cuda.torch_device("cpu" if cpu or not cuda.visible_gpus() else "cuda")
        with locating_task_errors(stage):
            self._task = make_task(stage)
            if not defines(self._task, "generate"):
                problem = f"the task `{saved.record.task}` has no method `generate`"
                raise LowresError(problem, where=shown(saved.path), fix="add one, as docs/tasks.md shows")
            self._front_end = front_end_of(self._task)
            self._model = _trained_model(self._task, stage, saved).to(self._device)
            self._front_end_module = self._front_end and build_front_end(self._front_end, self._device)

    def generate(self, audio: Audio | Sequence[Audio]) -> Any:
        """Return text, a score or `(samples, sample_rate)`, for an audio file or for mono samples at 16 kHz.

        Given a list, return a list.
        """
        clips: Any = audio if is_list(audio) else [audio]
        found = []
        for _, result in self.answers([question_of(clip, self._stage.data.prompt) for clip in clips]):
            if isinstance(result, LowresError):
                raise result
            found.append(result)
        return found if is_list(audio) else found[0]

    def speak(self, *_: Any, **__: Any) -> Any:
        raise LowresError("this is the run of a task, so it does not speak", fix="call `generate(audio)`")

    def answers(
        self, questions: Iterable[Question], advance: Callable[[float], None] = lambda _: None
    ) -> Iterator[tuple[Question, Generated | LowresError]]:
        """Yield each question with its result, or with the reason why it has none."""
        for question in questions:
            path = next((clip.path for clip in question.audio if isinstance(clip, Clip)), None)
            with locating_task_errors(self._stage), naming_clip(path), torch.no_grad(), cuda.cudnn_settings():
                result = self._answer(question)
            advance(1)
            yield question, result

    def _answer(self, question: Question) -> Generated | LowresError:
        try:
            return _checked(self._task.generate(self._model, self._example(question)))
        except BadRowError as error:
            return LowresError(str(error), where=question.where)
        except AudioError as error:
            return error
        except RuntimeError as error:
            if not cuda.is_out_of_memory(error):
                raise
            fix = "give a shorter clip, or use the CPU"
            return LowresError("out of memory", where=question.where, fix=fix, exit_code=ExitCode.WRONG_MACHINE)

    def _example(self, question: Question) -> dict[str, Any]:
        if len(question.audio) != 1:
            raise BadRowError("a task takes one clip per row")
        (clip,), (asked, text) = question.audio, question.row.exchanges[-1]
        path, samples = (clip.path, clip.samples) if isinstance(clip, Clip) else (None, len(clip))
        # The seed is the same for every clip, so a result does not depend on the other inputs.
        example = {"path": path, "samples": samples, "prompt": "".join(asked), "seed": seed_from(self._stage.seed)}
        example |= {"text": text} if text else {}
        if not (self._front_end and self._front_end_module):
            return example | {"audio": _wave(clip, SAMPLE_RATE)}
        example["frames"] = count_frames(self._front_end, samples)
        wave = torch.tensor(_wave(clip, self._front_end.sample_rate)).to(self._device)
        return example | {"features": self._front_end_module(wave).float().cpu()}


def _wave(clip: Clip | np.ndarray, rate: int) -> np.ndarray:
    if isinstance(clip, Clip):
        return read_clip(clip, rate)
    if rate == SAMPLE_RATE:
        return clip
    wave, count = soxr.resample(clip, SAMPLE_RATE, rate), samples_at(len(clip), rate)
    return np.pad(wave[:count], (0, max(0, count - len(wave))))


def _trained_model(task: Task, stage: Stage, saved: SavedModel) -> nn.Module:
    """Build the model on the CPU, in fp32 and eval mode, with the trained weights."""
    for key, checksum in local_contents(stage).items():
        if not key.endswith(".config") and checksum != saved.record.contents.get(key, checksum):
            problem = f"these are not the weights of `{key}` that this run was trained on: they have been replaced"
            raise LowresError(problem, where=shown(saved.path), fix="put the earlier weights back")
    with torch.random.fork_rng(devices=[]):
        runner = Builder(task, stage.seed).build(Settings(device="cpu"), _CPU)
    tensors = runner.stored_tensors()
    require_match(saved.shapes, tensors, shown(saved.path))
    if untrained := [name for name in changed_by_training(tensors) if name not in saved.shapes]:
        problem = f"the task's model has tensors that this run did not train:{first_few(untrained)}"
        raise LowresError(problem, where=shown(saved.path), fix="use the task's code as it was in training")
    with torch.no_grad():
        for name, values in saved.tensors():
            tensors[name].copy_(torch.from_numpy(values))
    return runner.model.eval()


def _checked(result: Any) -> Generated:
    if isinstance(result, str):
        return result
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], int | np.integer) and result[1] > 0:
        samples = _as_array(result[0])
        if samples.ndim == 1 and samples.dtype.kind == "f":
            if not np.isfinite(samples).all():
                raise BadRowError("the task generated samples that are not finite")
            return Sound(samples.astype(np.float32), int(result[1]))
    elif isinstance(result, numbers.Real | Tensor | np.ndarray) and (score := _as_array(result)).size == 1:
        if not math.isfinite(score.item()):
            raise BadRowError(f"the task gave a score of {score.item()}")
        return score.item()
    fix = "return text, one number, or `(samples, sample_rate)` with mono floats"
    raise LowresError(f"lowres cannot use the {type(result).__name__} that the task's `generate` returned", fix=fix)


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    return np.asarray(value)
