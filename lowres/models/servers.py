"""Which composed models llama.cpp and vLLM compute as lowres trains them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lowres.config.stage import LLAMA_CPP_WINDOW, ModelSpec
from lowres.errors import LowresError
from lowres.models.encoders.base import EncoderFamily
from lowres.models.encoders.whisper import Whisper
from lowres.models.served_tokenizer import llama_cpp_pre_tokenizer

SERVERS = {"gguf": "llama.cpp", "vllm": "vLLM"}  # by export format
_LLAMA_CPP_FRAMES = 1500  # in one window


class ServedLlm(NamedTuple):
    architecture: str  # in a GGUF file
    rotates_pairs: bool  # llama.cpp's rotary embedding turns neighbouring channels, where transformers' turns halves
    rope_types: tuple[str, ...] = ("default",)


# By `model_type`. vLLM can put each of these inside its UltravoxModel.
SERVED_LLMS = {
    "llama": ServedLlm("llama", rotates_pairs=True, rope_types=("default", "llama3")),
    "mistral": ServedLlm("llama", rotates_pairs=True),
    "qwen2": ServedLlm("qwen2", rotates_pairs=False),
    "qwen3": ServedLlm("qwen3", rotates_pairs=False),
}


def why_not_served(
    kind: str, spec: ModelSpec, encoder: EncoderFamily, llm: Any, tokenizer: Callable[[], str | None]
) -> LowresError | None:
    """Return what keeps a model out of the export format `kind`. `llm` is a config, and `tokenizer` gives a definition.

    What keeps it out of both formats comes first, so that a plan needs only one line.
    """
    if not isinstance(encoder, Whisper):
        return LowresError("the encoder is not Whisper", fix="name a Whisper model in `model.encoder`")
    if llm.model_type not in SERVED_LLMS:
        fix = f"name one of these types in `model.llm`: {', '.join(SERVED_LLMS)}"
        return LowresError(f"lowres cannot convert a `{llm.model_type}` LLM", fix=fix)
    if spec.projector.type != "ultravox":
        problem = f"llama.cpp and vLLM have no `{spec.projector.type}` projector"
        return LowresError(problem, fix="set `model.projector.type: ultravox`")
    frames, stack = encoder.config.max_source_positions, spec.projector.stack
    if spec.window == LLAMA_CPP_WINDOW and frames % stack:
        nearest = min((it for it in range(frames, 0, -1) if frames % it == 0), key=lambda it: abs(it - stack))
        problem = f"a stack of {stack} does not divide the {frames:,} frames of a window"
        return LowresError(problem, fix=f"set `model.projector.stack: {nearest}`")
    return _why_not_llama_cpp(spec, frames, llm, tokenizer) if kind == "gguf" else None


def _why_not_llama_cpp(
    spec: ModelSpec, frames: int, llm: Any, tokenizer: Callable[[], str | None]
) -> LowresError | None:
    if spec.window != LLAMA_CPP_WINDOW:
        return LowresError("llama.cpp does not trim Whisper's window", fix="set `model.encoder_window: full`")
    if frames != _LLAMA_CPP_FRAMES:
        return LowresError("llama.cpp's Whisper has a window of 30 s", fix="name such a model in `model.encoder`")
    if (rope := llm.rope_parameters["rope_type"]) not in SERVED_LLMS[llm.model_type].rope_types:
        unknown = f"`{rope}` rope scaling"
    elif llm.hidden_act != "silu":
        unknown = f"`{llm.hidden_act}` activation"
    elif not llama_cpp_pre_tokenizer(tokenizer()):
        unknown = "tokenizer"
    else:
        return None
    return LowresError(f"lowres cannot convert this LLM's {unknown}", fix="name another `model.llm`")
