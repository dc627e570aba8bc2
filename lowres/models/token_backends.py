"""Two tokenizer backends. With `plain`, text that looks like a special token is tokenized as ordinary text."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from lowres.files.hub_cache import model_location
from lowres.models.new_tokens import add_tokens


class RustTokenizer:
    def __init__(self, definition: str) -> None:
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def last_id(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    def ids(self, text: str, plain: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = plain
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class PythonTokenizer:
    def __init__(self, model: str, trusted: bool, new_tokens: Sequence[str], rows: int) -> None:
        from transformers import AutoTokenizer

        path, revision = model_location(model)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=trusted)
        add_tokens(self._tokenizer, new_tokens, rows)

    def last_id(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    def ids(self, text: str, plain: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=plain, verbose=False).input_ids

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)
