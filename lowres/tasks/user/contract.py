"""Check that a user's task follows the rules that make it train the same on any hardware. Runs on the CPU, in fp32."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes
from lowres.config.stage import Stage
from lowres.data.audio import Clip
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.device.meters import CpuMeter
from lowres.device.seeding import seed_everything
from lowres.engines.base import GATHER_WHOLE
from lowres.errors import first_few
from lowres.files.locations import shown
from lowres.tasks.protocol import Cache
from lowres.tasks.user.adapter import UserBatch, UserTask

_CPU, _SETTINGS = torch.device("cpu"), Settings(device="cpu")
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TOLERANCE = 1e-3
_MIN_DUMMY_SHARE = 0.8


class Violation(NamedTuple):
    problem: str
    fix: str
    only_under_zero3: bool = False


class _RememberingTask(UserTask):
    """Runs the front end once for each clip, as the cache does. The rules collate the same clips many times."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._heard: dict[Clip, dict[str, Any]] = {}

    def heard(self, clip: Clip, epoch: int | None, settings: Settings) -> dict[str, Any]:
        if clip not in self._heard:
            self._heard[clip] = super().heard(clip, epoch, settings)
        return copy.deepcopy(self._heard[clip])


class Contract:
    def __init__(self, stage: Stage) -> None:
        self._task = _RememberingTask(stage)
        data = self._task.read("train")
        if error := data.refusal():
            raise error
        # The examples are short, to be quick, and of different lengths, so that there is padding.
        by_size = np.argsort(self._task.all_sizes(data.index)[:, 0], kind="stable")
        self._examples = list(data.index.take(by_size[sorted({0, len(by_size) // 4, len(by_size) // 2})]))
        samples = data.index.column("samples")[by_size]
        self._clips = [clip for it in data.index.take(by_size[samples > 0][:1]) for clip in clips_of(it)]
        # With dropout off, the same examples must give the same loss.
        self._model = self._task.build(_SETTINGS, _CPU).eval()
        self._modules = dict(self._model.get_submodule("model").named_modules())

    def check(self) -> Iterator[tuple[str, Violation | None]]:
        """Yield each rule with its violation, or with None if the task follows it."""
        yield "`build` gives the same model each time", self._build_repeats()
        if self._clips and (front_end := self._task.options.cache(_SETTINGS.changed(encoder_cache=True))):
            yield "the front end gives the same features each time", self._front_end_repeats(front_end)
        yield "the loss is finite", (violation := self._loss_is_finite())
        if violation:
            return
        yield "the loss repeats", (violation := self._loss_repeats())
        if not violation:
            yield "the loss and metrics add up over examples", self._adds_up()
        yield "no layer mixes a batch's examples", self._no_batch_norm()
        yield "gradients reach every trainable parameter", self._gradients_reach()
        yield "`dummy_batch` is like a real batch", self._dummy_is_like_real()
        yield "every batch calls the same modules", self._calls_agree()

    def _batch(self, examples: list[Example]) -> UserBatch:
        return self._task.collate(examples, _SETTINGS)

    def _loss(self, examples: list[Example], seed: int = 0) -> float:
        seed_everything(seed)
        with torch.no_grad():
            return self._task.loss(self._model, self._batch(examples)).item()

    def _build_repeats(self) -> Violation | None:
        first, second = map(self._task.stored_tensors, (self._model, self._task.build(_SETTINGS, _CPU)))
        if not (changed := [name for name in first if name not in second or not first[name].equal(second[name])]):
            return None
        fix = "draw them from torch's, NumPy's or Python's global generator, which lowres seeds"
        return Violation(f"ranks would start with different weights:{first_few(changed)}", fix)

    def _front_end_repeats(self, front_end: Cache) -> Violation | None:
        inputs = front_end.collate(list(map(front_end.read, self._clips)))
        module = front_end.build(_CPU)
        first, second = (front_end.encode(module, inputs) for _ in range(2))
        if torch.allclose(first, second, _TOLERANCE, 1e-6, equal_nan=True):
            return None
        problem = f"the front end gave other features for the same clip, {shown(Path(self._clips[0].path))}"
        return Violation(problem, "they are cached, so draw noise in `collate`, and keep no state between clips")

    def _loss_is_finite(self) -> Violation | None:
        bad = [self._task.describe(example) for example in self._examples if not math.isfinite(self._loss([example]))]
        fix = "fix `loss`, or raise lowres.BadRowError in `sizes` for such examples"
        return Violation(f"the loss is not finite on:{first_few(bad)}", fix) if bad else None

    def _loss_repeats(self) -> Violation | None:
        first, second = self._loss(self._examples), self._loss(self._examples, seed=1)
        if math.isclose(first, second, rel_tol=1e-5):
            return None
        fix = 'draw noise in `collate`, from a generator seeded with `example["seed"]`'
        return Violation(f"with dropout off, the same examples gave losses of {first:.6g} and {second:.6g}", fix)

    def _adds_up(self) -> Violation | None:
        with torch.no_grad():
            together = self._task.metrics(self._model, self._batch(self._examples))
            alone = [self._task.metrics(self._model, self._batch([example])) for example in self._examples]
        if any(single.keys() != together.keys() for single in alone):
            fix = "return every name for every batch, with a count of 0 where it does not apply"
            return Violation("`metrics` gives different names for different batches", fix)
        sums = {"`loss`": (self._loss(self._examples), sum(self._loss([example]) for example in self._examples))}
        for name, metric in together.items():
            for at, part in enumerate(metric._fields):
                sums[f"the {part} of `{name}`"] = float(metric[at]), sum(float(single[name][at]) for single in alone)
        for what, (whole, added) in sums.items():
            if not math.isclose(whole, added, rel_tol=_TOLERANCE, abs_tol=1e-6):
                problem = f"{what} is {whole:.6g} for {len(alone)} examples together, and {added:.6g} one by one"
                fix = 'sum it (`reduction="sum"`), and mask the padding in every layer and in the sum'
                return Violation(problem, fix)
        return None

    def _no_batch_norm(self) -> Violation | None:
        self._model.train()
        names = [name for name, it in self._modules.items() if isinstance(it, _BATCH_NORMS) and it.training]
        self._model.eval()
        problem = f"with batch norm, the result depends on the micro-batch, and so on the profile:{first_few(names)}"
        return Violation(problem, "use LayerNorm or GroupNorm, or keep these in eval mode") if names else None

    def _gradients_reach(self) -> Violation | None:
        loss = self._task.loss(self._model.train(), self._batch(self._examples))
        if loss.requires_grad:
            loss.backward()
        tensors = self._task.stored_tensors(self._model)
        unreached = [name for name, it in tensors.items() if it.requires_grad and it.grad is None]
        self._model.eval().zero_grad()
        fix = "freeze them with `requires_grad_(False)`, or look for a `detach` or `no_grad` on their way to the loss"
        return Violation(f"no gradient reaches:{first_few(unreached)}", fix) if unreached else None

    def _dummy_is_like_real(self) -> Violation | None:
        example, meter = self._examples[-1], CpuMeter(None)
        sizes = self._task.sizes(example)

        def measure(batch: UserBatch) -> tuple[Tensor, int]:
            with meter.watching() as reading:
                loss = self._task.loss(self._model, batch.to(_CPU)).detach()
            return loss, reading.peak - reading.before

        measure(self._batch([example]))  # a warm-up: the meter counts the weights as new when it first sees them
        _, real = measure(self._batch([example] * 2))
        loss, dummy = measure(self._task.dummy_batch(sizes, 2, _SETTINGS))
        if not loss.isfinite():
            problem = f"a dummy batch of sizes {sizes} has a loss of {loss.item()}"
            return Violation(problem, "give it valid inputs and targets")
        if dummy >= _MIN_DUMMY_SHARE * real:
            return None
        problem = f"2 examples of sizes {sizes} take {format_bytes(real)}, and their dummy batch {format_bytes(dummy)}"
        fix = "make its tensors as large as those of `collate`, or the plan will underestimate memory"
        return Violation(problem, fix)

    def _calls_agree(self) -> Violation | None:
        whole = tuple(f"{name}." for name, it in self._modules.items() if getattr(it, GATHER_WHOLE, False))

        def calls(examples: list[Example]) -> list[str]:
            names: list[str] = []
            with ExitStack() as hooks:
                for name, module in self._modules.items():
                    if not name.startswith(whole):
                        hook = partial(lambda name, *_: names.append(name), name)
                        hooks.enter_context(module.register_forward_pre_hook(hook))
                self._loss(examples)
            return names

        one, several = calls(self._examples[:1]), calls(self._examples)
        if one == several or "." in whole:
            return None
        uneven = [name for name in dict.fromkeys(one + several) if one.count(name) != several.count(name)]
        problem = f"ZeRO-3 would hang, since ranks would call these modules differently:{first_few(uneven or one)}"
        return Violation(problem, "call them from a module that has `gather_whole = True`", only_under_zero3=True)
