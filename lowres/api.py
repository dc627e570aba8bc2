"""The functions of `lowres.__all__`. Importing the package imports nothing heavy."""

import warnings
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowres.tasks.trained import TrainedModel


def load(path: str | PathLike[str], *, cpu: bool = False, trust_remote_code: bool = False) -> "TrainedModel":
    """Open a finished run, or a composed model's export, on the first GPU if there is one.

    The result has `generate(audio, prompt=None, *, max_new_tokens=None)`.
    """
    from lowres.config.exports import find_trained
    from lowres.tasks.trained import TrainedModel, settings_for

    record, weights = find_trained(Path(path), trusted=trust_remote_code)
    return TrainedModel(record, weights, settings_for(record, warnings.warn, cpu=cpu))
