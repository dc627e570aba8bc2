"""A user's model, made ready for any engine."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lowres.config.settings import Dtype, Settings
from lowres.device.precision import autocast
from lowres.device.seeding import seed_everything
from lowres.engines.base import LOADED_WHOLE
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.errors import LowresError, first_few
from lowres.models.checkpointing import checkpoint_any, unwrapped_name
from lowres.tasks.user.base import Task


class Runner(nn.Module):
    """An engine wraps this and sees one call, so the task gets its model bare, and may call any part of it."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: Dtype) -> None:
        super().__init__()
        self.model = model
        self._precision = (torch.device("cpu") if device.type == "meta" else device), dtype
        setattr(self, LOADED_WHOLE, True)

    def forward(self, function: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        # Under ZeRO too, where the weights are in half precision and the task's inputs are not.
        with autocast(*self._precision):
            return function(self.model, batch)

    def stored_tensors(self) -> dict[str, Tensor]:
        """By their names in the model's own state dict."""
        persistent = self.model.state_dict(keep_vars=True)
        buffers = [(name, buffer) for name, buffer in self.model.named_buffers() if name in persistent]
        return {unwrapped_name(name): tensor for name, tensor in [*self.model.named_parameters(), *buffers]}


class Builder:
    def __init__(self, task: Task, seed: int) -> None:
        self._task = task
        self._seed = seed
        self.reads_weights_to_plan = False
        # In evaluation it reads the weights of layers that it does not call, which neither ZeRO-3 nor a trace expects.
        torch.backends.mha.set_fastpath_enabled(False)

    def build(self, settings: Settings, device: torch.device) -> Runner:
        model = copy.deepcopy(self._empty) if device.type == "meta" else self._built()
        checkpoint_any(model, self._task.layers(model), settings.gradient_checkpointing)
        if settings.dtype == "bf16":
            exempt_recurrent_layers(model)
        return Runner(model, device, settings.dtype)

    @cached_property
    def _empty(self) -> nn.Module:
        try:
            with torch.device("meta"):
                return self._built().to("meta")
        except (RuntimeError, ValueError):  # as from_pretrained() and Tensor.item() raise there
            self.reads_weights_to_plan = True
            return self._built().to("meta")

    def _built(self) -> nn.Module:
        seed_everything(self._seed)
        # New weights that were drawn shard by shard would depend on the number of ranks.
        with loading_whole():
            model = self._task.build()
        if not isinstance(model, nn.Module):
            raise LowresError(f"`build` gave a {type(model).__name__}", key="task", fix="return a torch.nn.Module")
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if not trained:
            raise LowresError("nothing in the model learns", key="task", fix="leave `requires_grad` on a parameter")
        if narrow := [name for name, parameter in trained.items() if parameter.dtype != torch.float32]:
            fix = "build them in fp32; the profile's `dtype` decides how they are computed"
            raise LowresError(f"these parameters learn, and are not fp32:{first_few(narrow)}", key="task", fix=fix)
        if lazy := [name for name, parameter in trained.items() if nn.parameter.is_lazy(parameter)]:
            raise LowresError(f"these parameters have no shape yet:{first_few(lazy)}", key="task", fix="give them one")
        return model.train()


def exempt_recurrent_layers(model: nn.Module) -> None:
    """They then compute in the dtype of their weights."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            hooks = _WithoutAutocast()
            layer.register_forward_pre_hook(hooks.enter, with_kwargs=True)
            layer.register_forward_hook(hooks.leave, always_call=True)


class _WithoutAutocast:
    def __init__(self) -> None:
        self._context = ExitStack()

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        weight = next(layer.parameters())
        self._context.enter_context(torch.autocast(weight.device.type, enabled=False))
        return _cast(args, weight.dtype), {name: _cast(value, weight.dtype) for name, value in kwargs.items()}

    def leave(self, *_: Any) -> None:
        self._context.close()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor | PackedSequence):
        return value.to(dtype)
    return tuple(_cast(item, dtype) for item in value) if isinstance(value, tuple | list) else value
