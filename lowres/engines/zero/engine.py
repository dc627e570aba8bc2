"""DeepSpeed ZeRO: optimizer state (stage 1), gradients (2) and weights (3) are sharded over the ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, set_z3_leaf_module
from torch import Tensor, nn

from lowres.config.stage import Stage
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.base import GATHER_WHOLE, Engine, Update, with_derived
from lowres.engines.optimizers import make_optimizer, read_moment, set_learning_rate, steps_taken, write_moment
from lowres.engines.spec import EngineSpec
from lowres.engines.zero import deepspeed_internals
from lowres.engines.zero.deepspeed_internals import adapt_to_cpu, full_shape, shard_length
from lowres.run.checkpoints import Counters


class ZeroEngine(Engine):
    def __init__(self, spec: EngineSpec) -> None:
        if spec.settings.device == "cpu":
            adapt_to_cpu()
        super().__init__(spec)

    def start(self, model: nn.Module, initial: Mapping[nn.Parameter, Tensor], stage: Stage) -> None:
        initial = with_derived(model, initial)
        for parameter, value in initial.items():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
                parameter.copy_(value)
        exact = self._lower_precision(model) | {p: value for p, value in initial.items() if p.requires_grad}
        for module in model.modules():
            if getattr(module, GATHER_WHOLE, False):
                set_z3_leaf_module(module, True)
        optimizer = make_optimizer(self.settings.optimizer_spec, model, stage)
        self._engine, _ = self.accelerator.prepare(model, optimizer)
        self.model = self._engine
        if self.spec.shards_weights:
            _register_attention_weights(model)
        # DeepSpeed made its fp32 weights from the rounded ones, so the exact values are restored.
        for parameter, value in exact.items():
            safe_set_full_fp32_param(parameter, value.to(self.device, torch.float32))
        self._check(model, optimizer, stage.max_grad_norm)

    def _lower_precision(self, model: nn.Module) -> dict[nn.Parameter, Tensor]:
        """Cast and move unsharded tensors, and return the exact values of the trainable ones that were cast.

        DeepSpeed does not do this for new modules inside a model that was loaded sharded.
        """
        dtype = TORCH_DTYPES[self.settings.dtype]
        exact = {}
        for parameter in model.parameters():
            if shard_length(parameter) is None and parameter.is_floating_point():
                if parameter.requires_grad and parameter.dtype != dtype:
                    exact[parameter] = parameter.data
                parameter.data = parameter.data.to(self.device, dtype)
            if scales := getattr(parameter, "quant_state", None):
                scales.to(self.device)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.device))
        return exact

    def _check(self, model: nn.Module, optimizer: torch.optim.Optimizer, max_grad_norm: float) -> None:
        engine, settings = self._engine, self.settings
        self.expect("model wrapper", "DeepSpeedEngine", type(engine).__name__)
        self.expect("ZeRO stage", settings.zero_stage, int(engine.zero_optimization_stage()))
        self.expect("ZeRO group size", settings.world_size, engine.dp_world_size)
        self.expect("dtype", TORCH_DTYPES[settings.dtype], engine.get_data_types()[0])
        self.expect("optimizer", type(optimizer).__name__, type(engine.basic_optimizer).__name__)
        self.expect("optimizer offload", settings.offload != "none", _offloads(engine.zero_offload_optimizer()))
        self.expect("parameter offload", settings.offload == "parameters", _offloads(engine.zero_offload_param()))
        self.expect("gradient clipping", max_grad_norm, engine.gradient_clipping())
        if self.spec.shards_weights:
            for name, parameter in model.named_parameters():
                share = math.ceil(math.prod(full_shape(parameter)) / settings.world_size)
                self.expect(f"a shard of {name} of length", share, shard_length(parameter))

    def backward(self, loss: Tensor, *, last: bool) -> None:
        # accelerate's backward() would also step, before the learning rate is set.
        self._engine.set_gradient_accumulation_boundary(last)
        # DeepSpeed averages over the ranks.
        self._engine.backward(loss * self.settings.world_size)

    def step(self, learning_rate: float) -> Update:
        set_learning_rate(self._engine.optimizer, learning_rate)
        self._engine.step()
        if not self._engine.was_step_applied():
            return Update(math.nan, skipped=True)
        return Update(float(self._engine.get_global_grad_norm()), skipped=False)

    def full_value(self, parameter: nn.Parameter) -> Tensor:
        return safe_get_full_fp32_param(parameter)

    def moment(self, name: str, parameters: Sequence[nn.Parameter]) -> Iterator[Tensor]:
        spec, optimizer = self.settings.optimizer_spec, self._engine.basic_optimizer
        with self._scratch_partitions() as partitions:
            for partition in partitions:
                partition.data.copy_(read_moment(spec, optimizer, partition, name))
            yield from map(safe_get_full_fp32_param, parameters)

    def set_moment(self, name: str, values: Iterable[tuple[nn.Parameter, Tensor]], steps: int) -> None:
        spec, optimizer = self.settings.optimizer_spec, self._engine.basic_optimizer
        with self._scratch_partitions() as partitions:
            for parameter, value in values:
                safe_set_full_fp32_param(parameter, value.to(self.device))
            for partition in partitions:
                write_moment(spec, optimizer, partition, name, partition, steps)

    @contextmanager
    def _scratch_partitions(self) -> Iterator[list[Tensor]]:
        """Yield the fp32 weight partitions as scratch space, and restore their values afterwards.

        A moment is sharded like the weights, so DeepSpeed can gather and scatter it there. Its own functions for
        moments work only after a step, and cannot read 8-bit ones.
        """
        partitions = deepspeed_internals.fp32_partitions(self._engine)
        weights = [partition.detach().cpu().numpy().copy() for partition in partitions]
        try:
            yield partitions
        finally:
            for partition, values in zip(partitions, weights, strict=True):
                partition.data.copy_(torch.from_numpy(values))

    def counters(self) -> Counters:
        scale, steps = deepspeed_internals.loss_scale(self._engine) if self.settings.dtype == "fp16" else (None, 0)
        return Counters(
            optimizer_steps=steps_taken(self._engine.basic_optimizer), loss_scale=scale, steps_at_scale=steps
        )

    def set_loss_scale(self, scale: float, steps_at_scale: int) -> None:
        deepspeed_internals.set_loss_scale(self._engine, scale, steps_at_scale)


def _offloads(section: object) -> bool:
    # A user's own options may add the section, with no device.
    return getattr(section, "device", "none") != "none"


def _register_attention_weights(model: nn.Module) -> None:
    """Tell ZeRO-3 that torch's attention reads its output layer's weights without calling that layer."""
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            for parameter in module.out_proj.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)
