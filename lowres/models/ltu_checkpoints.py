"""Read the checkpoints and base folders that LTU's authors released, and convert their tensor names to lowres's."""

import re
from collections import Counter
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import shown
from lowres.models.lora import by_stored_name
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import Pretrained, read_tensors

_PREFIX = r"^(?:module\.)?(?:base_model\.model\.)?(?:model\.)?"
_RENAMES = {
    r"audio_encoder\.(.+)": r"encoder.\1",
    r"audio_proj\.1\.(.+)": r"projector.output.\1",
    r"(layers\..+\.lora_[AB])(?:\.default)?\.weight": r"llm.model.\1.weight",
    # A fully tuned checkpoint holds the LLM too.
    r"(layers\..+|embed_tokens\.weight|norm\.weight)": r"llm.model.\1",
    r"lm_head\.weight": "llm.lm_head.weight",
}
_COMPUTED = "rotary_emb.inv_freq"  # their transformers saves this buffer for each layer
_FIX = "check that `model` has the architecture, the Whisper and the LLM that it was trained with"


def read_checkpoint(path: Path, stage: Stage) -> tuple[dict[str, Tensor], LoraSpec | None, str]:
    """Return a checkpoint's tensors in fp32, its LoRA settings, and a note that says which tensors were used."""
    found, llm_count = _read(path)
    computed = [found.pop(name) for name in list(found) if name.endswith(_COMPUTED)]
    # An LLM's 27 GB stay mapped from their file, unless they share memory, which safetensors refuses to save.
    uses = Counter(value.untyped_storage().data_ptr() for value in found.values())
    tensors = {
        _renamed(name): value.to(torch.float32, copy=uses[value.untyped_storage().data_ptr()] > 1).contiguous()
        for name, value in found.items()
    }
    lora_a = {name: value for name, value in tensors.items() if name.endswith(".lora_A.weight")}
    lora = None
    if lora_a:  # a checkpoint does not say what its alpha was
        shape = {"rank": len(next(iter(lora_a.values()))), "targets": sorted({name.split(".")[-3] for name in lora_a})}
        lora = stage.lora.changed(**shape)
    model = ModelBuilder(stage.model, lora).build(Settings(device="cpu"), (), 0, torch.device("meta"))
    shapes = {name: value.shape for name, value in by_stored_name(model).items()}
    parts = Counter(map(_part_of, tensors))
    wrong = [
        f"{name} is {list(value.shape)}, and "
        + (f"here it is {list(shapes[ours])}" if ours in shapes else "has no place here")
        for name, value in found.items()
        if shapes.get(ours := _renamed(name)) != value.shape
    ]
    wrong += [f"{name} is missing" for name in shapes if _part_of(name) in parts and name not in tensors]
    if wrong or not tensors:
        problem = f"does not match this model:{first_few(wrong)}" if wrong else "holds no audio or LoRA weights"
        raise LowresError(f"{shown(path)} {problem}", key="init_from", fix=_FIX)
    taken = ", ".join(f"{count} of the {part}" for part, count in parts.items())
    left = f"; the other {llm_count} are an LLM's, which is loaded from `model.llm`" if llm_count else ""
    left += f"; the other {len(computed)} are rotary frequencies, which are computed" if computed else ""
    return tensors, lora, f"{shown(path)} gave {counted(len(tensors), 'tensor')}: {taken}{left}"


def _part_of(name: str) -> str:
    if name.startswith("llm."):
        return "LoRA adapters" if ".lora_" in name else "fully tuned LLM"
    return name.partition(".")[0]


def _read(path: Path) -> tuple[dict[str, Tensor], int]:
    """Return the tensors of a checkpoint or base folder, and the number of a folder's LLM tensors that were skipped."""
    if path.is_dir():
        source = Pretrained(str(path), "init_from")
        found = source.tensors(lambda name: "audio" in name or "lora" in name)
        return found, len(source.weight_names()) - len(found)
    try:
        return read_tensors(path, lambda _: True), 0
    except (OSError, ValueError, SafetensorError) as error:
        raise LowresError(f"cannot read {shown(path)}: {error}", key="init_from", fix="download it again") from error


def _renamed(name: str) -> str:
    for pattern, new in _RENAMES.items():
        if match := re.fullmatch(_PREFIX + pattern, name):
            return match.expand(new)
    return name
