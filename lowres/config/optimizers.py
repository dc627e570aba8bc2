"""The optimizers that a profile can name. The schema, the planner, the engines and checkpoints all read this table."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple


class OptimizerSpec(NamedTuple):
    class_path: str
    options: dict[str, Any]  # for the constructor, beside `lr` and `weight_decay`
    moments: tuple[str, ...]  # its state for each weight, by torch's names; checkpoints store them under these
    trainer_name: str | None  # the `optim` of transformers' Trainer; None for Trainer's default
    eight_bit: bool = False
    in_auto: bool = False  # `optimizer: auto` tries these, in the table's order

    @property
    def state_bytes(self) -> float:
        """The bytes of state per trainable element. An 8-bit moment also has an fp32 scale for each block."""
        return len(self.moments) * (1 + 4 / BLOCK_SIZE if self.eight_bit else 4)

    @property
    def library(self) -> str:
        return self.class_path.partition(".")[0]


BLOCK_SIZE = 256  # of bitsandbytes's 8-bit optimizers
_ADAM = ("exp_avg", "exp_avg_sq")
# Unfused, CUDA's default makes a temporary as large as all the trainable weights, which the planner does not count.
_FUSED = {"fused": True}
OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim.AdamW", _FUSED, _ADAM, None, in_auto=True),
    "adamw_8bit": OptimizerSpec(
        "bitsandbytes.optim.AdamW8bit", {}, _ADAM, "adamw_bnb_8bit", eight_bit=True, in_auto=True
    ),
    "paged_adamw_8bit": OptimizerSpec(
        "bitsandbytes.optim.PagedAdamW8bit", {}, _ADAM, "paged_adamw_8bit", eight_bit=True, in_auto=True
    ),
    "sgd": OptimizerSpec("torch.optim.SGD", _FUSED, (), "sgd"),
}

if TYPE_CHECKING:
    Optimizer = str
else:
    Optimizer = Literal[*OPTIMIZERS]
