"""Add `model.new_tokens` to Whisper's tokenizer, each in the place of one of its rarest text tokens.

Every decoder reads an id after the special tokens as a time, and whisper.cpp finds those tokens by the vocabulary's
size. So the vocabulary cannot grow, at its end or before them.
"""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import Tokenizer

from lowres.errors import LowresError
from lowres.models.new_tokens import KEY, NewTokens, add_tokens


def replace_rare_tokens(
    tokenizer: Any, tokens: Sequence[str], rows: int, suppressed: Collection[int]
) -> tuple[NewTokens, list[str]]:
    """Add the tokens, and also return the text of those given up. Such text is then spelt in smaller tokens."""
    if not tokens:
        return NewTokens(), []
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary, merges = definition["model"]["vocab"], definition["model"]["merges"]
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    end = added.get("<|endoftext|>", len(vocabulary))
    parts_of: dict[str, list[str]] = {}
    for merge in merges:
        parts_of.setdefault("".join(merge), []).extend(merge)
    uses = Counter(part for merge in merges for part in merge)
    uses.update(added.keys())
    # BPE numbers its tokens from the commonest to the rarest. Bytes stay, as do the parts of other tokens.
    rarest = (
        name
        for name in sorted(vocabulary, key=vocabulary.get, reverse=True)
        if len(name) > 1 and not uses[name] and vocabulary[name] < end and vocabulary[name] not in suppressed
    )
    taken: dict[int, str] = {}
    # One at a time, so that a longer list gives its first tokens the same ids.
    for token in tokens:
        if token in added and not (token.startswith("<|") and added[token] < rows) and added[token] > end:
            problem = f"this Whisper's tokenizer has `{token}` after its special tokens, where it is read as a time"
            raise LowresError(problem, key=KEY, fix="use the tokenizer files of the original Whisper, which lack it")
        if token not in vocabulary and token not in added:
            if (name := next(rarest, None)) is None:
                raise LowresError(f"Whisper has no text token left to give to `{token}`", key=KEY, fix="list fewer")
            vocabulary[token] = vocabulary.pop(name)
            taken[vocabulary[token]] = name
            uses.subtract(parts_of.get(name, ()))
        uses[token] += 1
    gone = set(taken.values())
    definition["model"]["merges"] = [merge for merge in merges if "".join(merge) not in gone]
    given_up = [tokenizer.backend_tokenizer.decode([number]) for number in taken]
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(definition)).model
    return NewTokens(add_tokens(tokenizer, tokens, rows).ids, end, frozenset(taken)), given_up
