"""Export Whisper for transformers, for faster-whisper, or for whisper.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from lowres.data.audio import SAMPLE_RATE
from lowres.errors import ExitCode, LowresError
from lowres.inference.export.ggml import GGML_FILE, write_ggml
from lowres.inference.export.model_card import whisper_card
from lowres.inference.export.stock_weights import adapted_layers, fully_trained_parts, merge_into, save_adapter
from lowres.models.whisper.builder import WhisperBuilder
from lowres.run.exports import ExportFormat
from lowres.run.folder import ModelRecord

# faster-whisper reads these from the model's folder. Without them it would download others, or assume 80 mel bins.
_FOR_FASTER_WHISPER = ["tokenizer.json", "preprocessor_config.json"]


@dataclass(frozen=True)
class WhisperExport:
    builder: WhisperBuilder
    record: ModelRecord
    tensors: dict[str, Tensor]

    def write(self, kind: ExportFormat, folder: Path, note: Callable[[str], None], *, merge: bool) -> str:
        """Write the model's files, and return its model card."""
        writers = {
            "peft": self._write_adapter,
            "transformers": self._write_merged,
            "ctranslate2": self._write_ctranslate2,
            "ggml": self._write_ggml,
        }
        library: str = kind
        if kind == "transformers" and not merge:
            if whole := sorted(fully_trained_parts(self.tensors)):
                note(f"an adapter cannot hold the fully trained {' and '.join(whole)}, so the whole model is written")
            else:
                library = "peft"
                note("transformers ignores an adapter's generation config; load it as README.md shows, or use --merge")
        writers[library](folder)
        return whisper_card(self.record, library, self._generation_config())

    def _write_adapter(self, folder: Path) -> None:
        stock = {_stock_name(name): value for name, value in self.tensors.items()}
        specs = adapted_layers(self.tensors, self.record, _stock_name)
        save_adapter(folder, self.builder.source.name, stock, specs, self.builder.new_tokens.ids)
        self._generation_config().save_pretrained(folder)
        self._save_processor(folder)

    def _write_merged(self, folder: Path) -> None:
        self._merged().save_pretrained(folder)
        self._save_processor(folder)

    def _write_ctranslate2(self, folder: Path) -> None:
        if not find_spec("ctranslate2"):
            fix = "install it with `pip install ctranslate2`, which is the extra `ctranslate2` of lowres"
            raise LowresError("--format ctranslate2 needs that library", fix=fix, exit_code=ExitCode.WRONG_MACHINE)
        from ctranslate2.converters import TransformersConverter

        # Beside the export, since the temporary folder is often on a small disk.
        with TemporaryDirectory(dir=folder.parent) as merged:
            self._write_merged(Path(merged))
            TransformersConverter(merged, copy_files=_FOR_FASTER_WHISPER).convert(str(folder), force=True)

    def _write_ggml(self, folder: Path) -> None:
        files = self.builder.files
        tokens = files.tokenizer.convert_ids_to_tokens(list(range(files.vocabulary.end)))
        write_ggml(folder / GGML_FILE, self._merged(), self._extractor().mel_filters, tokens)

    def _merged(self) -> Any:
        source = self.builder.source
        config = source.config()  # the builder's own has its dropout turned off
        config.forced_decoder_ids = None  # transformers would fall back on these
        model = source.model(WhisperForConditionalGeneration, config, "auto")
        merge_into(model, self.tensors, self.record, _stock_name, self.builder.new_tokens.ids)
        model.generation_config = self._generation_config()
        return model

    def _generation_config(self) -> Any:
        return self.builder.files.generation_config(self.record.model, self.record.labels)

    def _extractor(self) -> WhisperFeatureExtractor:
        seconds = self.builder.encoder.max_samples // SAMPLE_RATE
        return WhisperFeatureExtractor(feature_size=self.builder.config.num_mel_bins, chunk_length=seconds)

    def _save_processor(self, folder: Path) -> None:
        self.builder.files.tokenizer.save_pretrained(folder)
        self._extractor().save_pretrained(folder)


def _stock_name(stored: str) -> str:
    return f"model.{stored}"
