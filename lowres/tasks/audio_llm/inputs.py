"""Find out whether LTU-AS is trained with the spoken words as its input, and so needs them to answer."""

from collections.abc import Callable

import numpy as np

from lowres.data.index import Index
from lowres.models.chat import AUDIO

_HEADING = "### Input:\n"
# Spelling millions of rows would take minutes, and a model learns nothing from inputs that are rarer than this.
_SAMPLED_ROWS = 4096


def has_inputs(index: Index, spell: Callable[[list[int]], str]) -> bool:
    rows = index.take(np.random.default_rng(0).choice(len(index), min(len(index), _SAMPLED_ROWS), replace=False))
    return any(_HEADING in spell([it for piece in row["pieces"] for it in piece if it != AUDIO]) for row in rows)
