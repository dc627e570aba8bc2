"""Relate a tokenizer's definition, the contents of its tokenizer.json, to the way that servers tokenize."""

import json
from typing import Any

SENTENCEPIECE = "default"  # llama.cpp's name for no pre-tokenizer
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has each way of splitting a text built in. Here is its name for each list of steps, as `_step` gives them.
PRE_TOKENIZERS = {
    ("words to bytes",): "gpt-2",
    ("single digits", "words to bytes"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
    ("mark spaces",): SENTENCEPIECE,
}


def without_space_prefix(definition: str) -> str:
    """Stop a tokenizer from putting a space before a text.

    llama.cpp, vLLM and lowres cut a prompt into texts at different places, so each would put those spaces elsewhere.
    """
    tokenizer = json.loads(definition)
    steps = [step for step in _steps(tokenizer["normalizer"]) if step["type"] != "Prepend"]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None
    for step in _steps(tokenizer["pre_tokenizer"]):
        step |= {key: off for key, off in (("prepend_scheme", "never"), ("add_prefix_space", False)) if key in step}
    return json.dumps(tokenizer, ensure_ascii=False)


def llama_cpp_pre_tokenizer(definition: str | None) -> str | None:
    """Return llama.cpp's name for this tokenizer's way of splitting a text, or None if it has no such tokenizer."""
    if definition is None or (tokenizer := json.loads(definition))["model"]["type"] != "BPE":
        return None
    steps = [*_steps(tokenizer["normalizer"]), *_steps(tokenizer["pre_tokenizer"])]
    # llama.cpp does not compose accents, but nearly all text has them composed already.
    name = PRE_TOKENIZERS.get(tuple(_step(step) for step in steps if step["type"] != "NFC"))
    return None if name == SENTENCEPIECE and not tokenizer["model"]["byte_fallback"] else name


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("normalizers") or part.get("pretokenizers", []) for step in _steps(inner)]
    return [part] if part else []


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "use_regex": splits}:
            return "words to bytes" if splits else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Metaspace", "split": False} | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "mark spaces"
    return str(step["type"])
