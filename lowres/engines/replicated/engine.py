"""One process, and DDP: every rank holds the whole model.

Gradients add up in one local buffer, which is all-reduced once a step. torch's DistributedDataParallel wrapper
would put that collective inside the last backward pass, where a rank is likeliest to run out of memory, and would
need a backward pass from ranks that have no examples.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from lowres.config.stage import Stage
from lowres.engines.base import Engine, Update, with_derived
from lowres.engines.optimizers import make_optimizer, read_moment, set_learning_rate, steps_taken, write_moment
from lowres.engines.spec import INITIAL_SCALE_POWER, SCALE_GROWTH_STEPS
from lowres.engines.streaming import move_to_device
from lowres.run.checkpoints import Counters


class ReplicatedEngine(Engine):
    def start(self, model: nn.Module, initial: Mapping[nn.Parameter, Tensor], stage: Stage) -> None:
        with torch.no_grad():
            for parameter, value in with_derived(model, initial).items():
                parameter.copy_(value)
        self.model, self.streamer = model, move_to_device(model, self.device, self.settings.layer_streaming)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._gradients = share_gradient_buffer(self._trainable)
        self._optimizer = make_optimizer(self.settings.optimizer_spec, model, stage)
        self._max_grad_norm = stage.max_grad_norm
        # accelerate's scaler and autocast are not used: on the CPU, they silently turn fp16 into fp32.
        self._scaler = torch.amp.GradScaler(
            self.device.type,
            init_scale=2.0**INITIAL_SCALE_POWER,
            growth_interval=SCALE_GROWTH_STEPS,
            enabled=self.settings.dtype == "fp16",
        )
        # The scaler creates its scale at first use, and a rank may reach its first step with no examples.
        self._scaler.scale(torch.zeros((), device=self.device))

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._scaler.scale(loss).backward()

    def step(self, learning_rate: float) -> Update:
        self.all_reduce(self._gradients)
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self._trainable if parameter.grad is not None])
        grad_norm = norm.item()
        finite = math.isfinite(grad_norm)
        if finite:
            if self._max_grad_norm:
                nn.utils.clip_grads_with_norm_(self._trainable, self._max_grad_norm, norm)
            set_learning_rate(self._optimizer, learning_rate)
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._gradients.zero_()
        return Update(grad_norm, skipped=not finite)

    def full_value(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def moment(self, name: str, parameters: Sequence[nn.Parameter]) -> Iterator[Tensor]:
        return (read_moment(self.settings.optimizer_spec, self._optimizer, parameter, name) for parameter in parameters)

    def set_moment(self, name: str, values: Iterable[tuple[nn.Parameter, Tensor]], steps: int) -> None:
        for parameter, value in values:
            write_moment(self.settings.optimizer_spec, self._optimizer, parameter, name, value, steps)

    def counters(self) -> Counters:
        scaler = self._scaler.state_dict()  # empty unless in fp16
        return Counters(
            optimizer_steps=steps_taken(self._optimizer),
            loss_scale=scaler.get("scale"),
            steps_at_scale=scaler.get("_growth_tracker", 0),
        )

    def set_loss_scale(self, scale: float, steps_at_scale: int) -> None:
        steps = min(steps_at_scale, SCALE_GROWTH_STEPS - 1)  # DeepSpeed counts one further before it grows the scale
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": steps})

    def discard_gradients(self) -> None:
        self._gradients.zero_()


def share_gradient_buffer(parameters: list[nn.Parameter]) -> Tensor:
    """Make each parameter's gradient a view of one new buffer."""
    lengths = [parameter.numel() for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(lengths))
    for parameter, piece in zip(parameters, buffer.split(lengths), strict=True):
        parameter.grad = piece.view_as(parameter)
    return buffer
