"""Write an export that lowres itself opens: the trained tensors and their record, beside copies of the base models."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from lowres.errors import LowresError
from lowres.inference.export.model_card import codec_lm_card
from lowres.inference.export.stock_weights import copy_model_files
from lowres.run.base_models import pinned
from lowres.run.exports import ExportFormat
from lowres.run.folder import FORMAT_VERSION, WEIGHTS_FILE, ModelRecord
from lowres.run.saved_model import EXPORT_FILE


def save_for_lowres(record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    """Each base model belongs in a folder that is named after its key."""
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
    # Use relative paths, so that the export does not reveal this machine's folders.
    relative = record.model.changed(**{key: key for key in record.model.sources})
    exported = record.changed(model=relative, learnt={"seed": record.learnt.get("seed", 0)})
    text = exported.model_dump_json(indent=2, exclude={"contents", "run_id", "stopped_by_patience"})
    (folder / EXPORT_FILE).write_text(text + "\n", encoding="utf-8")


def export_codec_lm(
    kind: ExportFormat, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> str:
    """Write the model's files, and return its model card."""
    if merge or kind != "transformers":
        raise LowresError("a model that makes audio is only exported for lowres", fix="leave out --format and --merge")
    for key, name in pinned(record.model, record.contents).sources.items():
        copy_model_files(name, folder / key, with_weights=True)
    save_for_lowres(record, tensors, folder)
    return codec_lm_card(record)
