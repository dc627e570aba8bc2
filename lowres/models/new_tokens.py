"""Add `model.new_tokens` to a tokenizer, and work out which rows of the embeddings they train."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken

from lowres.errors import LowresError

KEY = "model.new_tokens"


class NewTokens(NamedTuple):
    ids: Sequence[int] = ()  # the tokens whose rows are trained
    known: int = 0  # the rows of the pretrained embeddings that have a token
    unknown: frozenset[int] = frozenset()  # those of `ids` that have no pretrained row to start from
    block: range = range(0)  # tokens without text, such as a codec's, which come after all others

    @property
    def all_ids(self) -> list[int]:
        return [*self.ids, *self.block]


def add_tokens(tokenizer: Any, tokens: Sequence[str], rows: int) -> NewTokens:
    """Make each of these one token in any text. The pretrained embeddings have this many `rows`."""
    if not tokens:
        return NewTokens()
    known = min(len(tokenizer), rows)
    whole = {token.content for token in tokenizer.added_tokens_decoder.values()}
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in whole])
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    for token, number in zip(tokens, ids, strict=True):
        # Byte-level tokenizers read some letters, such as `ä`, as the names of bytes.
        if (decoded := tokenizer.decode([number], clean_up_tokenization_spaces=False)).strip() != token.strip():
            problem = f"`{token}` cannot be a token of this tokenizer, which would decode it as `{decoded}`"
            raise LowresError(problem, key=KEY, fix="spell it in ASCII, here and in the data; or leave it out")
    # The embeddings can have no gap, so a token without a row that comes before one of these gets a row too.
    ids += sorted(set(range(rows, max(ids))) - set(ids))
    return NewTokens(ids, known, frozenset(number for number in ids if number >= known))
