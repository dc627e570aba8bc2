"""The README of an export. The user's values are JSON in a code block, so they are never read as Markdown."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowres.data.audio import SAMPLE_RATE
from lowres.files.hub_cache import Location
from lowres.inference.export.ggml import GGML_FILE
from lowres.models.whisper.vocabulary import MAX_PAUSE
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord
from lowres.version import __version__

_SETTINGS = ("train", "tuning", "lora.rank", "lora.alpha", "batch_size", "epochs", "max_steps", "step", "learning_rate")
_AUDIO_LLM_USAGE = {
    "lowres": 'import lowres\n\nprint(lowres.load(FOLDER).generate("clip.wav", PROMPT))',
    "peft": "model = peft.PeftModel.from_pretrained(BASE_MODEL, FOLDER)  # with the base model's processor",
    "transformers": "model = BASE_MODEL_CLASS.from_pretrained(FOLDER)  # the processor is there too",
}


def audio_llm_card(record: ModelRecord, *, merged: bool) -> str:
    library = "lowres" if not record.model.pretrained else "transformers" if merged else "peft"
    facts, usage = {"prompt": record.prompt}, _AUDIO_LLM_USAGE[library]
    if library == "peft" and record.model.new_tokens:
        usage += "\nprocessor.tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)  # it has the new tokens"
    return _card(record, "An audio-LLM", library, "audio-text-to-text", usage, facts)


def whisper_card(record: ModelRecord, library: str, generation_config: Any) -> str:
    """Only transformers reads the generation config, so the other tools' commands name what it holds."""
    assert record.labels
    language, task = getattr(generation_config, "language", None), getattr(generation_config, "task", "transcribe")
    timed = record.model.timestamps
    opening = 'pipeline = transformers.pipeline("automatic-speech-recognition", FOLDER)'
    configuring = "pipeline.model.generation_config = transformers.GenerationConfig.from_pretrained(FOLDER)"
    printing = 'print(pipeline("clip.wav")["text"])'
    options = f"language={language!r}, task={task!r}, without_timestamps={not timed}"
    options += f", max_initial_timestamp={MAX_PAUSE / SAMPLE_RATE:g}" * timed
    # By default faster-whisper never writes quotes or brackets.
    options += ", suppress_tokens=[]" * bool(record.labels.suppressed_tokens)
    transcribe = f"segments, _ = model.transcribe('clip.wav', {options})"
    flags = [f"--language {language or 'auto'}"] * bool(record.labels.languages)
    flags += ["--translate"] * (task == "translate") + ["--no-timestamps"] * (not timed)
    usage = {
        "peft": "\n".join([opening, configuring, printing]),
        "transformers": "\n".join([opening, printing]),
        "ctranslate2": f"model = faster_whisper.WhisperModel(FOLDER)\n{transcribe}",
        "ggml": " ".join([f"whisper-cli --model {GGML_FILE}", *flags, "clip.wav"]),
    }
    facts: dict[str, Any] = {"languages": record.labels.languages, "tasks": record.labels.tasks, "timestamps": timed}
    facts |= {"borrowed language tokens": record.model.language_tokens} if record.model.language_tokens else {}
    return _card(record, "Whisper", library, "automatic-speech-recognition", usage[library], facts)


def _card(
    record: ModelRecord, title: str, library: str, pipeline: str, usage: str, own_facts: Mapping[str, Any]
) -> str:
    names = list(pinned(record.model, record.contents).sources.values())
    on_hub = [name for name in names if not Path(name).is_absolute()]
    facts = {
        "made from": [name if name in on_hub else Path(name).name for name in names],
        **own_facts,
        **({"new tokens": record.model.new_tokens} if record.model.new_tokens else {}),
        **{key: record.learnt[key] for key in _SETTINGS if record.learnt.get(key) is not None},
        "dtype": record.dtype,
        "quantization": record.quantization,
    }
    settings = "\n".join(f"{key}: {json.dumps(value)}" for key, value in facts.items())
    lines = [
        *("---", f"library_name: {library}", f"pipeline_tag: {pipeline}"),
        *([f"base_model: {json.dumps([Location.parse(name).path for name in on_hub])}"] if on_hub else []),
        *("---", "", f"# {title} fine-tuned with lowres {__version__}", "", *_indented(usage), ""),
        *("Its last stage:", "", *_indented(settings), ""),
        "The licences of the models that it was made from, and of its training data, still apply.",
    ]
    return "\n".join(lines) + "\n"


def _indented(text: str) -> list[str]:
    return [f"    {line}".rstrip() for line in text.splitlines()]
