"""Build a user's model, and wrap it so that any engine can run it."""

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
    """The module that an engine wraps. The engine sees one call, and the task may call any part of its own model."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: Dtype) -> None:
        super().__init__()
        self.model = model
        self._precision = (torch.device("cpu") if device.type == "meta" else device), dtype
        setattr(self, LOADED_WHOLE, True)

    def forward(self, function: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        # Autocast is needed under ZeRO too, where the weights are in half precision and the task's inputs are not.
        with autocast(*self._precision):
            return function(self.model, batch)

    def stored_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers, by their names in the model's own state dict."""
        persistent = self.model.state_dict(keep_vars=True)
        buffers = [(name, buffer) for name, buffer in self.model.named_buffers() if name in persistent]
        return {unwrapped_name(name): tensor for name, tensor in [*self.model.named_parameters(), *buffers]}


class Builder:
    def __init__(self, task: Task, seed: int) -> None:
        self._task = task
        self._seed = seed
        self.reads_weights_to_plan = False
        # The fast path reads the weights of layers without calling them, which breaks ZeRO-3 and tracing in evaluation.
        torch.backends.mha.set_fastpath_enabled(False)

    def build(self, settings: Settings, device: torch.device) -> Runner:
        model = copy.deepcopy(self._meta_model) if device.type == "meta" else self._build_model()
        checkpoint_any(model, self._task.layers(model), settings.gradient_checkpointing)
        if settings.dtype == "bf16":
            _disable_autocast_in_rnns(model)
        return Runner(model, device, settings.dtype)

    @cached_property
    def _meta_model(self) -> nn.Module:
        try:
            with torch.device("meta"):
                return self._build_model().to("meta")
        except (RuntimeError, ValueError):  # from_pretrained() and Tensor.item() raise these on the meta device
            self.reads_weights_to_plan = True
            return self._build_model().to("meta")

    def _build_model(self) -> nn.Module:
        seed_everything(self._seed)
        # New weights that were initialized shard by shard would depend on the number of ranks.
        with loading_whole():
            model = self._task.build()
        if not isinstance(model, nn.Module):
            raise LowresError(f"`build` gave a {type(model).__name__}", key="task", fix="return a torch.nn.Module")
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if not trained:
            raise LowresError("the model has nothing to train", key="task", fix="set `requires_grad` on a parameter")
        if not_fp32 := [name for name, parameter in trained.items() if parameter.dtype != torch.float32]:
            fix = "build them in fp32; the profile's `dtype` decides how they are computed"
            raise LowresError(f"these trainable parameters are not fp32:{first_few(not_fp32)}", key="task", fix=fix)
        if lazy := [name for name, parameter in trained.items() if nn.parameter.is_lazy(parameter)]:
            fix = "use layers with explicit sizes instead of lazy ones"
            raise LowresError(f"these parameters have no shape yet:{first_few(lazy)}", key="task", fix=fix)
        return model.train()


def _disable_autocast_in_rnns(model: nn.Module) -> None:
    """Run recurrent layers in their weights' dtype. Under any autocast cuDNN uses fp16, which needs loss scaling."""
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
