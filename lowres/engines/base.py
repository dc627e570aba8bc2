"""The `Engine` interface, through which the training loop runs collectives, backward passes and optimizer steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from lowres.config.stage import Stage
from lowres.device.cuda import is_gpu, torch_device
from lowres.device.precision import autocast
from lowres.engines.spec import EngineSpec
from lowres.engines.streaming import LayerStreamer
from lowres.errors import ExitCode, LowresError
from lowres.run.checkpoints import Counters

T = TypeVar("T")

# A module with this attribute set is gathered whole by ZeRO-3. It is for modules that read their children's
# weights directly, or that call them a number of times which differs from rank to rank. The module must be frozen,
# or its input must need a gradient: otherwise DeepSpeed reduces its gradients before they exist.
GATHER_WHOLE = "gather_whole"
# These tell the planner that ZeRO-3 shards a module only after it has loaded, and that a layer can be quantized.
LOADED_WHOLE = "loaded_whole"
QUANTIZABLE = "quantizable"
# This marks a layer that is stored in NF4 with scales that are not quantized, and so take four times the memory.
FP32_SCALES = "fp32_scales"
# This marks a layer that runs differently from others with the same weight shapes. Its value says how.
VARIANT = "variant"


class DerivedWeights(nn.Module, ABC):
    """A module whose weights start from others of the model, and so must follow when `init_from` replaces those."""

    @abstractmethod
    def derive(self, initial: Mapping[nn.Parameter, Tensor]) -> dict[nn.Parameter, Tensor]:
        """Return the starting values that change, given the `initial` values of the model's other weights."""


def with_derived(model: nn.Module, initial: Mapping[nn.Parameter, Tensor]) -> dict[nn.Parameter, Tensor]:
    modules = (module for module in model.modules() if isinstance(module, DerivedWeights))
    return {weight: value for module in modules for weight, value in module.derive(initial).items()} | dict(initial)


@dataclass(frozen=True)
class Update:
    """What an optimizer step did."""

    grad_norm: float  # before clipping
    skipped: bool  # the gradient was not finite, so the weights are as they were


class Engine(ABC):
    """Runs training steps across ranks.

    Creating one joins the process group. Do so before the model loads, since ZeRO-3 shards it during loading.
    """

    # The model to call, which may be wrapped. `start` sets it.
    model: nn.Module
    streamer: LayerStreamer | None = None  # `start` sets it if layers are streamed

    def __init__(self, spec: EngineSpec) -> None:
        self.spec, self.lockstep = spec, spec.lockstep
        self.settings = settings = spec.settings
        if settings.device == "cpu":
            # This starts gloo with the true rank and size. Accelerator(cpu=True) would switch DeepSpeed off,
            # and Accelerator() alone would leave each process believing that it is the only one.
            PartialState(cpu=True)
        self.accelerator = Accelerator()
        found = self.accelerator.device
        self.expect("device", settings.device, "cuda" if is_gpu(found) else found.type)
        self.device = torch_device(settings.device)
        self.rank: int = self.accelerator.process_index
        self.expect("number of processes", settings.world_size, self.accelerator.num_processes)
        self.expect("process group size", settings.world_size, dist.get_world_size() if dist.is_initialized() else 1)
        uses_deepspeed = self.accelerator.distributed_type == DistributedType.DEEPSPEED
        self.expect("use of DeepSpeed", spec.library == "deepspeed", uses_deepspeed)

    def expect(self, what: str, planned: object, found: object) -> None:
        """Raise if `found` differs from the plan. accelerate falls back silently, and the weights would not show it."""
        if planned != found:
            raise LowresError(
                f"the plan is for {self.settings.engine}, with {what} {planned}, but this worker got {found}",
                fix="start it with `lowres launch`, or with the exact command that `--dry-run` prints, "
                "and unset any ACCELERATE_* variables",
                exit_code=ExitCode.RUN_FAILED,
            )

    def facts(self) -> dict[str, object]:
        """Return the engine, world size and backend that are really in use, for the log."""
        return {
            "engine": self.settings.engine,
            "world_size": self.accelerator.num_processes,
            "backend": self.accelerator.state.backend,
        }

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place."""
        if self.settings.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, values: Sequence[int]) -> list[list[int]]:
        if self.settings.world_size == 1:
            return [list(map(int, values))]
        rows = [values if rank == self.rank else [0] * len(values) for rank in range(self.settings.world_size)]
        return self.all_reduce(torch.tensor(rows, dtype=torch.long, device=self.device)).tolist()

    def all_gather_objects(self, items: list[T]) -> list[T]:
        return gather_object(items) if self.settings.world_size > 1 else items

    def all_reduce_sum(self, value: int) -> int:
        return int(self.all_reduce(torch.tensor(int(value), device=self.device)))

    def all_reduce_min(self, value: int) -> int:
        tensor = torch.tensor(value, device=self.device)
        if self.settings.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def all_reduce_max(self, value: int) -> int:
        return -self.all_reduce_min(-value)

    def barrier(self) -> None:
        self.all_reduce_sum(0)  # unlike torch's barrier, this needs no device id under NCCL

    def precision(self) -> AbstractContextManager[object]:
        """Return the precision context for a forward pass."""
        return nullcontext() if self.spec.casts_model else autocast(self.device, self.settings.dtype)

    def close(self) -> None:
        self.accelerator.wait_for_everyone()
        self.accelerator.end_training()

    @abstractmethod
    def start(self, model: nn.Module, initial: Mapping[nn.Parameter, Tensor], stage: Stage) -> None:
        """Prepare the model and its optimizer for training. The `initial` values replace those it was built with."""

    @abstractmethod
    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Run backward and add to the step's gradient, which is the sum over all calls on all ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> Update:
        """Clip the gradient and update the weights. Every rank must call it, even one that had no examples."""

    @abstractmethod
    def full_value(self, parameter: nn.Parameter) -> Tensor:
        """Return a trainable parameter, unsharded and in fp32. Every rank must call it, in the same order."""

    @abstractmethod
    def moment(self, name: str, parameters: Sequence[nn.Parameter]) -> Iterator[Tensor]:
        """Yield one optimizer moment for each parameter, unsharded and in fp32. Every rank must read it to the end."""

    @abstractmethod
    def set_moment(self, name: str, values: Iterable[tuple[nn.Parameter, Tensor]], steps: int) -> None:
        """Set one optimizer moment and the step count. Every rank must call it, with all trainable parameters."""

    @abstractmethod
    def counters(self) -> Counters: ...

    @abstractmethod
    def set_loss_scale(self, scale: float, steps_at_scale: int) -> None: ...

    def discard_gradients(self) -> None:
        """Drop the gradients of the step so far. Only an engine that is not in lockstep can do this."""
        raise NotImplementedError
