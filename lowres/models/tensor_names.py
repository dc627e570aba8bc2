"""The names under which trained tensors are stored."""

from collections.abc import Mapping

from torch import Tensor, nn

from lowres.config.run_folder import Shapes
from lowres.errors import LowresError, counted, first_few


def by_stored_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """peft's wrappers are left out of the names, so that a weight is called the same with and without LoRA."""
    return {
        name.replace(".base_layer.", ".").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
    }


def changed_by_training(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that learn, and the buffers."""
    return {name: it for name, it in tensors.items() if it.requires_grad or not isinstance(it, nn.Parameter)}


def require_match(stored: Shapes, tensors: Mapping[str, Tensor], source: str) -> None:
    """Every stored tensor must have its place in the model."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    misfits = [
        f"{name}: stored as {shape}, " + (f"but here {shapes[name]}" if name in shapes else "but not in this model")
        for name, shape in sorted(stored.items())
        if shapes.get(name) != shape
    ]
    if misfits:
        raise LowresError(
            f"this model does not match {counted(len(misfits), 'tensor')} of {source}:{first_few(misfits)}",
            key="init_from",
            fix="give this stage the `model` and `lora`, or the `task`, that the earlier one was trained with",
        )
