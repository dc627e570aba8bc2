"""Warn of a stage whose answers may never end."""

from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.errors import LowresError
from lowres.models.builders import Builder
from lowres.run.lineage import StageOutput


def warnings_on_end_of_turn(
    builder: Builder, stage: Stage, settings: Settings, parent: StageOutput | None, *, download: bool = False
) -> list[str]:
    """Check the output row of the token that ends an answer, if it stays frozen and its weights are at hand."""
    # An `init_from` that has not finished yet may train it.
    if (stage.trains_decoder and settings.tuning == "full") or (stage.init_from and not parent):
        return []
    try:
        end = builder.end_of_turn
    except LowresError:  # a plan without data needs no tokenizer, and reading the data reports this
        return []
    if end.token_id in builder.new_tokens.ids or (parent and end.matrix in parent.shapes):
        return []
    if download:
        end.download()
    return list(end.warnings())
