"""The README of an export. The user's values are JSON in a code block, so they are never read as Markdown."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowres.data.audio import SAMPLE_RATE
from lowres.files.hub_cache import Location
from lowres.inference.export.ggml import GGML_FILE
from lowres.inference.export.native_servers import Serving
from lowres.models.whisper.vocabulary import MAX_PAUSE
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord
from lowres.version import __version__

_SETTINGS = ("train", "tuning", "lora.rank", "lora.alpha", "batch_size", "epochs", "max_steps", "step", "learning_rate")
GGUF_MODEL, GGUF_MMPROJ = "model.gguf", "mmproj.gguf"
# The base model's sampling and penalties were no part of training.
_VLLM = "vllm serve FOLDER --generation-config vllm --override-generation-config '{\"temperature\": 0}'"
_EXPORT_FOR_VLLM = "lowres export RUN FOLDER --format vllm"
_READ_ONLY = "This folder follows vLLM's source, and has not been run with it."


def composed_card(record: ModelRecord, kind: str) -> str:
    if kind == "gguf":
        files = f"--model {GGUF_MODEL} --mmproj {GGUF_MMPROJ} --jinja --temp 0"
        # With an empty prompt, the program would start a chat. Its mark for the clip stands in.
        prompt = "PROMPT" if record.prompt is None else shlex.quote(_escaped(record.prompt) or "<__media__>")
        usage = f"llama-mtmd-cli {files} --audio clip.wav --prompt {prompt}\nllama-server {files}"
        advice = (
            "Without `--jinja`, the prompt is not that of training. Give it clips of 16 kHz, since llama.cpp resamples "
            "in another way. Build 9222 adds a silent window of 30 s to a clip, as training did; for a later build "
            "that does not, pad each clip with silence to 31 s."
        )
        return _audio_llm_card(record, "gguf", usage, [advice])
    if kind == "vllm":
        advice = f"The code to trust is ultravox_processor.py, which prepares the audio. {_READ_ONLY}"
        return _audio_llm_card(record, "vllm", f"{_VLLM} --trust-remote-code", [advice])
    usage = 'import lowres\n\nprint(lowres.load(FOLDER).generate("clip.wav", PROMPT))'
    return _audio_llm_card(record, "lowres", usage, [])


def codec_lm_card(record: ModelRecord) -> str:
    usage = 'import lowres\nimport soundfile\n\nsoundfile.write("speech.wav", *lowres.load(FOLDER).speak(TEXT))'
    facts = {"speakers": list(filter(None, record.speakers))}
    return _card(record, "A speech generator", "lowres", "text-to-speech", usage, facts)


def native_card(record: ModelRecord, kind: str, serving: Serving, *, merged: bool) -> str:
    if not merged:
        usage = "model = peft.PeftModel.from_pretrained(BASE_MODEL, FOLDER)  # with the base model's processor"
        if record.model.new_tokens:
            usage += "\nprocessor.tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)  # with the new tokens"
        advice = "vLLM refuses an adapter that holds a projector, and names the layers otherwise. Serve it merged:"
        return _audio_llm_card(record, "peft", usage, [advice, _indented(f"{_EXPORT_FOR_VLLM}\n{_VLLM}")])
    if kind == "vllm" and serving.save_for_vllm:
        return _audio_llm_card(record, "vllm", _VLLM, [_READ_ONLY])
    more = ["To serve it with vLLM:", _indented(_VLLM)]
    if serving.save_for_vllm:
        more = ["vLLM needs other names for these tensors:", _indented(f"{_EXPORT_FOR_VLLM}\n{_VLLM}")]
    if serving.why_not_converted:
        more += [f"llama.cpp's converter {serving.why_not_converted}."]
    else:
        commands = [
            f"python convert_hf_to_gguf.py FOLDER --outfile {GGUF_MODEL}",
            f"python convert_hf_to_gguf.py FOLDER --outfile {GGUF_MMPROJ} --mmproj",
            f"llama-server --model {GGUF_MODEL} --mmproj {GGUF_MMPROJ} --temp 0",
        ]
        more += [
            "With llama.cpp, which prepares the audio and the prompt in its own way:",
            _indented("\n".join(commands)),
        ]
    more += ["The servers' commands follow their source, and have not been run."]
    usage = "model = BASE_MODEL_CLASS.from_pretrained(FOLDER)  # the processor is there too"
    return _audio_llm_card(record, "transformers", usage, more)


def _audio_llm_card(record: ModelRecord, library: str, usage: str, more: Sequence[str]) -> str:
    model, facts = record.model, {"prompt": record.prompt}
    if model.system_prompt is not None:
        facts["system prompt"] = model.system_prompt
        more = [*["Send the system prompt below with each request."] * bool(model.pretrained), *more]
    if model.language:
        facts = {"language": model.language}
        how = "the processor's `apply_transcription_request`, or a server's `/v1/audio/transcriptions`"
        more = [f"It was trained in transcription mode, so give the language to {how}.", *more]
    return _card(record, "An audio-LLM", library, "audio-text-to-text", usage, facts, more)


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
    record: ModelRecord,
    title: str,
    library: str,
    pipeline: str,
    usage: str,
    own_facts: Mapping[str, Any],
    more: Sequence[str] = (),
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
    settings = "\n".join(f"{key}: {_as_json(value)}" for key, value in facts.items())
    lines = [
        *("---", f"library_name: {library}", f"pipeline_tag: {pipeline}"),
        *([f"base_model: {json.dumps([Location.parse(name).path for name in on_hub])}"] if on_hub else []),
        *("---", "", f"# {title} fine-tuned with lowres {__version__}", "", _indented(usage), ""),
        *(f"{paragraph}\n" for paragraph in more),
        *("Its last stage:", "", _indented(settings), ""),
        "The licences of the models that it was made from, and of its training data, still apply.",
    ]
    return "\n".join(lines) + "\n"


def _as_json(value: Any) -> str:
    """Write a value on one line. Letters of any script stay readable, and what does not print is escaped."""
    return "".join(it if it.isprintable() else json.dumps(it)[1:-1] for it in json.dumps(value, ensure_ascii=False))


def _escaped(prompt: str) -> str:
    """Write a prompt on one line, with the escapes that llama.cpp reads."""
    return "".join(
        it if it.isprintable() and it != "\\" else "".join(f"\\x{byte:02x}" for byte in it.encode()) for it in prompt
    )


def _indented(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
