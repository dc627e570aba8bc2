"""The names under which trained tensors are stored."""

from torch import nn

from lowres.config.run_folder import Shapes
from lowres.errors import LowresError, counted, first_few


def by_stored_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """peft's wrappers are left out of the names, so that a weight is called the same with and without LoRA."""
    return {
        name.replace(".base_layer.", ".").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
    }


def require_match(stored: Shapes, model: nn.Module, source: str) -> None:
    """Every stored tensor must have its place in the model."""
    shapes = {name: tuple(parameter.shape) for name, parameter in by_stored_name(model).items()}
    misfits = [
        f"{name}: stored as {shape}, " + (f"but here {shapes[name]}" if name in shapes else "but not in this model")
        for name, shape in sorted(stored.items())
        if shapes.get(name) != shape
    ]
    if misfits:
        raise LowresError(
            f"this model does not match {counted(len(misfits), 'tensor')} of {source}:{first_few(misfits)}",
            key="init_from",
            fix="give this stage the `model` and `lora` sections that the earlier one was trained with",
        )
