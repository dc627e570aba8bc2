"""Fake tensors, and the mode that runs operations on them.

torch's own FakeTensorMode takes seconds for a step, and planning takes dozens. This one asks torch's meta kernels
once for each operation and set of shapes, and caches the result. What does not depend on a weight (positions,
masks, indices) is really computed, so that a model takes the same branches as in training.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lowres.device.allocations import Allocation, AllocationCounter, tensors_in
from lowres.device.torch_internals import NO_TORCH_FUNCTION, TorchDispatchMode, restride, tensor_without_data
from lowres.plan.trace.work import Work, backward_flops, forward_flops

# An operation that makes a float tensor is faked if an input, or the requested shape, has more elements than this.
_LARGE = 100_000
_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.masked_select.default)
_ONLY_ALLOCATING = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class UntraceableError(Exception):
    """The step cannot be traced, because its shapes or control flow depend on tensor values."""


class FakeTensor(Tensor):
    block: Allocation | None  # None for weights, which are counted elsewhere
    is_weight = False  # or computed from weights alone
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UntraceableError(f"{func} met a fake tensor outside its trace")

    def tolist(self) -> NoReturn:
        raise UntraceableError("it reads a tensor's values with tolist()")


def fake_tensor(shape: Any, strides: Any, dtype: torch.dtype, block: Allocation | None) -> FakeTensor:
    tensor = tensor_without_data(FakeTensor, shape, strides, dtype)
    tensor.block = block
    return tensor


class _Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int
    source: int | None  # the input whose memory it shares
    in_place: bool


# The results and FLOPs of each operation, keyed by the operation and the signature of its inputs.
_result_cache: dict[Any, tuple[Any, int]] = {}


class Tracer(TorchDispatchMode):
    """A dispatch mode that runs operations on fake tensors, and counts their allocations and work."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations = AllocationCounter()
        # Each operation counts this many times in the three totals below.
        self.repeats = 0
        self.frozen = Work()
        self.differentiated = Work()
        self.backward_flops = 0
        self.new_blocks: list[weakref.ref[Allocation]] | None = None
        self.before_next_operation: Callable[[], None] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.before_next_operation:
            callback, self.before_next_operation = self.before_next_operation, None
            callback()
        kwargs = kwargs or {}
        inputs: list[Tensor] = []
        signatures = _signature(args, inputs), tuple(kwargs), _signature(tuple(kwargs.values()), inputs)
        key: tuple[Any, ...] = (func, *signatures)
        fake = any(type(tensor) is FakeTensor for tensor in inputs)
        key += (fake,)
        large = not fake and _is_large(inputs, args) and not func.is_view
        # A mask's values decide the shape that indexing gives, so that result is not reused.
        if (fake or large) and (key not in _result_cache or func in _INDEXING):
            _result_cache[key] = _infer(func, args, kwargs, required=fake)
        if not fake and not (large and _is_new_float(_result_cache[key][0])):
            result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                self.allocations.track(tensor)
            return result
        results, flops = _result_cache[key]
        outputs = self._make_outputs(results, inputs)
        if self.repeats:
            self._count(func, inputs, outputs, results, flops)
        return outputs

    def _count(self, func: Any, inputs: list[Tensor], outputs: Any, results: Any, flops: int) -> None:
        on_weights = bool(inputs) and all(map(_is_weight, inputs))
        if on_weights and type(outputs) is FakeTensor:
            outputs.is_weight = True
        if func.is_view:
            return
        work = self.differentiated if any(tensor.requires_grad for tensor in inputs) else self.frozen
        work.operations += self.repeats
        if flops:
            work.flops += flops * self.repeats
            self.backward_flops += backward_flops(func, inputs, flops) * self.repeats
        is_alias = type(results) is _Result and results.source is not None and not results.in_place
        if is_alias or func.overloadpacket in _ONLY_ALLOCATING:
            return
        tensors = [*inputs, *tensors_in(outputs)]
        if on_weights:
            work.cast_bytes += self.repeats * sum(tensor.nbytes for tensor in tensors)
        else:
            work.activation_bytes += self.repeats * sum(tensor.nbytes for tensor in tensors if not _is_weight(tensor))

    def _make_outputs(self, result: Any, inputs: list[Tensor]) -> Any:
        if type(result) is not _Result:
            is_sequence = type(result) in (list, tuple)
            return type(result)(self._make_outputs(item, inputs) for item in result) if is_sequence else result
        if result.source is None:
            block = Allocation(self.allocations, result.size)
            if self.new_blocks is not None:
                self.new_blocks.append(weakref.ref(block))
            return fake_tensor(result.shape, result.strides, result.dtype, block)
        source = inputs[result.source]
        if not result.in_place:
            return fake_tensor(result.shape, result.strides, result.dtype, getattr(source, "block", None))
        if (source.shape, source.stride()) != (result.shape, result.strides):
            restride(source, result.shape, result.strides)
        return source


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.is_weight


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item, tensors) for item in value])
    return type(value), value  # 1 and 1.0 promote differently


def _is_large(inputs: list[Tensor], args: Any) -> bool:
    if inputs:
        return any(tensor.numel() > _LARGE for tensor in inputs)
    is_shape = args and isinstance(args[0], list | tuple) and all(isinstance(length, int) for length in args[0])
    return bool(is_shape) and math.prod(args[0]) > _LARGE


def _is_new_float(result: Any) -> bool:
    return type(result) is _Result and result.dtype.is_floating_point and result.source is None


def _infer(func: Any, args: Any, kwargs: dict[str, Any], *, required: bool) -> tuple[Any, int]:
    """Run an operation on the meta device, and return its results' metadata and its FLOPs."""
    inputs: list[Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_mask = func in _INDEXING and type(value) is not FakeTensor and value.dtype == torch.bool
            inputs.append(
                value if is_mask else torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            )
            return inputs[-1]
        if isinstance(value, list | tuple):
            return [on_meta(item) for item in value]
        return torch.device("meta") if isinstance(value, torch.device) else value

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return tuple(map(describe, value)) if isinstance(value, list | tuple) else value
        storage = value.untyped_storage()
        source = next((at for at, tensor in enumerate(inputs) if tensor.untyped_storage() is storage), None)
        in_place = source is not None and inputs[source] is value and not func.is_view
        return _Result(tuple(value.shape), value.stride(), value.dtype, storage.nbytes(), source, in_place)

    args, kwargs = on_meta(args), {name: on_meta(value) for name, value in kwargs.items()}
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if not required:
            return None, 0
        raise UntraceableError(f"{func}: {str(error).splitlines()[0]}") from error
    return describe(result), forward_flops(func, args, kwargs, result)
