"""The README of an export."""

import json
from pathlib import Path

from lowres.files.hub_cache import Location
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord
from lowres.version import __version__

_SETTINGS = ("train", "tuning", "lora.rank", "lora.alpha", "batch_size", "epochs", "max_steps", "step", "learning_rate")


def model_card(record: ModelRecord, *, merged: bool) -> str:
    """Return the README's text. The user's values are JSON in a code block, so they are never read as Markdown."""
    names = list(pinned(record.model, record.contents).sources.values())
    on_hub = [name for name in names if not Path(name).is_absolute()]
    library = "lowres" if not record.model.pretrained else "transformers" if merged else "peft"
    facts = {
        "made from": [name if name in on_hub else Path(name).name for name in names],
        "prompt": record.prompt,
        **{key: record.learnt[key] for key in _SETTINGS if record.learnt.get(key) is not None},
        "dtype": record.dtype,
        "quantization": record.quantization,
    }
    settings = "\n".join(f"{key}: {json.dumps(value)}" for key, value in facts.items())
    lines = [
        *("---", f"library_name: {library}", "pipeline_tag: audio-text-to-text"),
        *([f"base_model: {json.dumps([Location.parse(name).path for name in on_hub])}"] if on_hub else []),
        *("---", "", f"# An audio-LLM fine-tuned with lowres {__version__}", "", *_indented(_USAGE[library]), ""),
        *("Its last stage:", "", *_indented(settings), ""),
        "The licences of the models that it was made from, and of its training data, still apply.",
    ]
    return "\n".join(lines) + "\n"


def _indented(text: str) -> list[str]:
    return [f"    {line}".rstrip() for line in text.splitlines()]


_USAGE = {
    "lowres": 'import lowres\n\nprint(lowres.load(FOLDER).generate("clip.wav", PROMPT))',
    "peft": "model = peft.PeftModel.from_pretrained(BASE_MODEL, FOLDER)  # with the base model's processor",
    "transformers": "model = BASE_MODEL_CLASS.from_pretrained(FOLDER)  # the processor is there too",
}
