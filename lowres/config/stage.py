"""A stage: what is learnt, from which data, on any hardware."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lowres.config.schema import Name, OneOrMore, Schema
from lowres.config.settings import Tuning

Part = Literal["projector", "llm"]


class ProjectorSpec(Schema):
    type: Literal["linear", "mlp", "qformer"] = "mlp"
    stack: PositiveInt = 5


class ModelSpec(Schema):
    encoder: Name
    encoder_window: Literal["full", "trim"] = "full"
    projector: ProjectorSpec = ProjectorSpec()
    llm: Name
    system_prompt: str | None = None


class LoraSpec(Schema):
    rank: PositiveInt = 8
    alpha: PositiveFloat = 16.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    targets: OneOrMore[Name] | None = None


class DataSpec(Schema):
    train: Name
    eval: Name | None = None
    prompt: str | None = None
    max_seconds: Annotated[float, Field(ge=0.1)] = 30.0
    max_tokens: PositiveInt = 256
    too_long: Literal["error", "skip", "truncate"] = "error"
    bad_rows: Literal["error", "skip"] = "error"
    group_by_audio: bool = False


class Stage(Schema):
    format_version: Literal[1] = 1
    model: ModelSpec
    init_from: Name | None = None
    train: OneOrMore[Part]
    tuning: Tuning | None = None
    lora: LoraSpec = LoraSpec()
    data: DataSpec
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    learning_rate: PositiveFloat = 1e-4
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    save_steps: PositiveInt | None = None
    save_minutes: PositiveFloat = 30.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    output_dir: Name
