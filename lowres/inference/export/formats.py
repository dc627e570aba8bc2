"""Choose the exporter for a model and a format, and add the model card."""

import shutil
from collections.abc import Callable
from pathlib import Path

from lowres.errors import LowresError
from lowres.inference.export.audio_llm import export_audio_llm
from lowres.inference.export.own_format import export_codec_lm
from lowres.inference.export.whisper import WhisperExport
from lowres.models.builders import builder_of
from lowres.models.codec_lm import CodecLmBuilder
from lowres.models.servers import SERVERS
from lowres.models.whisper.builder import WhisperBuilder
from lowres.run.exports import SETTINGS_FILE, ExportFormat, ExportSettings
from lowres.run.saved_model import SavedModel
from lowres.train.weights import tensors_of


def export_as(kind: ExportFormat, saved: SavedModel, folder: Path, note: Callable[[str], None], *, merge: bool) -> None:
    record, builder = saved.record, builder_of(saved.record)
    if isinstance(builder, CodecLmBuilder):
        card = export_codec_lm(kind, record, tensors_of(saved), folder, merge=merge)
    elif isinstance(builder, WhisperBuilder):
        if kind in SERVERS:
            fix = "use --merge for vLLM, or --format ggml for whisper.cpp"
            raise LowresError(f"--format {kind} is only for an audio-LLM, and this is Whisper", fix=fix)
        card = WhisperExport(builder, record, tensors_of(saved)).write(kind, folder, note, merge=merge)
    elif kind == "transformers" or kind in SERVERS:
        card = export_audio_llm(kind, builder, record, tensors_of(saved), folder, merge)
    else:
        raise LowresError(f"--format {kind} is only for Whisper, and this is an audio-LLM", fix="leave out --format")
    if kind == "transformers" or (kind == "vllm" and record.model.pretrained):
        (folder / SETTINGS_FILE).write_text(ExportSettings.of(saved).model_dump_json(indent=2) + "\n", encoding="utf-8")
    (folder / "README.md").write_text(card, encoding="utf-8")
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(folder / "README.md", path)  # safetensors leaves them readable by the owner alone
