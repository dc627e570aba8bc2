"""Find the family of a stage's model."""

from importlib import import_module

from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.families.base import Family
from lowres.models.families.composed import Composed
from lowres.models.families.ltu import Ltu, LtuAs
from lowres.models.pretrained import source_of

# The module and class for each `model_type`. Imports are slow, so only the module in use is imported.
NATIVE = {
    "qwen2_audio": ("qwen2_audio", "Qwen2Audio"),
    "voxtral": ("voxtral", "Voxtral"),
    "audioflamingo3": ("audioflamingo3", "AudioFlamingo3"),
    "qwen3_asr": ("qwen3_asr", "Qwen3Asr"),
    "gemma3n": ("gemma3n", "Gemma3n"),
    "gemma4": ("gemma4", "Gemma4"),
    "glmasr": ("glmasr", "GlmAsr"),
    "granite_speech": ("granite_speech", "GraniteSpeech"),
    "qwen2_5_omni": ("qwen2_5_omni", "Qwen25Omni"),
    "qwen2_5_omni_thinker": ("qwen2_5_omni", "Qwen25Omni"),
}


def find_family(spec: ModelSpec) -> Family:
    if spec.architecture:
        return Ltu(spec) if spec.architecture == "ltu" else LtuAs(spec)
    if not spec.pretrained:
        return Composed(spec)
    source = source_of(spec, "pretrained")
    config = source.config()
    if config.model_type not in NATIVE:
        raise LowresError(
            f"{source.name} is a `{config.model_type}` model, which is not Whisper or a supported audio-LLM",
            key=source.key,
            fix=f"use one of these types: whisper, {', '.join(NATIVE)}; or name a `model.encoder` and a `model.llm`",
        )
    file, name = NATIVE[config.model_type]
    return getattr(import_module(f"{__package__}.{file}"), name)(source, config, spec)
