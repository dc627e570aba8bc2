"""Hugging Face models by name or folder, with failures put in the user's terms."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig

from lowres.errors import LowresError, first_few

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Pretrained:
    name: str
    key: str  # the stage key that names it

    def config(self) -> PreTrainedConfig:
        """transformers then picks SDPA where it can. A config.json may ask for FlashAttention, which a V100 lacks."""
        return self.load(AutoConfig, "config.json", attn_implementation=None)

    def load(self, auto_class: Any, what: str, **options: Any) -> Any:
        with self._explaining(what):
            return auto_class.from_pretrained(self.name, trust_remote_code=False, **options)

    def model(
        self,
        model_class: Any,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        unused: tuple[str, ...] = (),
        **options: Any,
    ) -> Any:
        """The model with its weights. Only those named in `unused` may be absent from its files."""
        with self._explaining("weights"):
            model, report = model_class.from_pretrained(
                self.name, config=config, dtype=dtype, output_loading_info=True, **options
            )
        # A sharded load does not apply ties, nor say that a tied weight needs no copy of its own.
        missing = sorted(set(report["missing_keys"]) - set(model.all_tied_weights_keys) - set(unused))
        if missing or report["error_msgs"]:
            raise LowresError(
                f"these weights of {self.name} did not load, and would be random:"
                f"{first_few(missing + list(report['error_msgs']))}",
                key=self.key,
                fix="use a complete model, saved by save_pretrained()",
            )
        return model

    def require_weights(self) -> None:
        folder = Path(self.name)
        if folder.is_absolute() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
            raise LowresError(
                f"{self.name} holds no weights",
                key=self.key,
                fix="add model.safetensors; only a dry run can do without",
            )

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if Path(self.name).is_absolute():
                fix = "the folder must hold a model that transformers supports, as save_pretrained() writes it"
            else:
                fix = "check the name or path and the network; a gated model also needs `hf auth login`"
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise LowresError(f"cannot load the {what} of {self.name}: {reason}", key=self.key, fix=fix) from error


def quieten_transformers() -> None:
    """Its load reports and progress bars would repeat on every rank; `Pretrained.model` checks what matters in them."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # It warns, on import, of an optional CPU kernel that only inference would use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
