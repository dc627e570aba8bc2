"""The schema of a stage: what to train, and on which data. A stage does not depend on the hardware."""

from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from lowres.config.schema import UNION_TAG, Name, OneOrMore, Schema, as_list, dumped_if_set
from lowres.config.settings import Tuning
from lowres.errors import LowresError, suggest

ModelPart = Literal["encoder", "projector", "llm", "decoder"]
SpeechTask = Literal["transcribe", "translate"]
Tracker = Literal["tensorboard", "wandb"]
Split = Literal["train", "eval"]
Metric = Literal["loss", "wer", "cer", "exact_match", "bleu", "chrf"]
DEFAULT_METRICS: list[Metric] = ["loss", "wer", "cer", "exact_match"]
Normalizer = Literal["default", "whisper-english", "none"]


class ProjectorSpec(Schema):
    type: Literal["linear", "mlp", "qformer", "ultravox"] = "mlp"
    stack: PositiveInt = 5


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if len(set(tokens)) < len(tokens) or not all(map(str.strip, tokens)):
        raise ValueError("each token must be listed once, and have more than spaces")
    return tokens


class ModelSpec(Schema):
    architecture: Literal["ltu-as", "ltu"] | None = None
    pretrained: Name | None = None
    encoder: Name | None = None
    encoder_window: Literal["full", "trim"] = "full"
    projector: ProjectorSpec = ProjectorSpec()
    codec: Name | None = dumped_if_set(None)
    codebooks: PositiveInt | None = dumped_if_set(None)
    llm: Name | None = None
    system_prompt: str | None = None
    trust_remote_code: bool = False
    new_tokens: Annotated[list[Name], BeforeValidator(as_list), AfterValidator(_distinct_tokens)] = dumped_if_set([])
    language: Name | None = dumped_if_set(None)
    language_tokens: dict[Name, Name] = dumped_if_set({})  # for each language that Whisper lacks, one that it has
    task: SpeechTask = dumped_if_set("transcribe")
    timestamps: bool = dumped_if_set(False)
    previous_text_share: Annotated[float, Field(ge=0, le=1)] = dumped_if_set(0.5)

    @property
    def sources(self) -> dict[str, str]:
        """The Hub names and folders that the model is made from, by key."""
        return {key: name for key in ("pretrained", "encoder", "codec", "llm") if (name := getattr(self, key))}

    @property
    def window(self) -> str:
        """How the encoder pads a clip, and which frames are kept. With `ultravox`, a full window is llama.cpp's."""
        is_served = self.projector.type == "ultravox" and self.encoder_window == "full"
        return self.architecture or (LLAMA_CPP_WINDOW if is_served else self.encoder_window)

    @property
    def summary(self) -> str:
        if self.architecture:
            return f"{self.architecture.upper()} on {' + '.join(self.sources.values())}"
        if self.codec:
            return f"{self.llm}, making the codes of {self.codec}"
        return self.pretrained or f"{self.encoder} + {self.projector.type} projector + {self.llm}"

    def require_one_form(self) -> None:
        form = "pretrained" if self.pretrained else self.architecture or ("codec" if self.codec else None)
        needed, optional = _FORMS[form]
        for key, field in type(self).model_fields.items():
            if key in needed and getattr(self, key) is None:
                raise LowresError(f"`model.{key}` is missing", key="model", fix="add it; it has no default")
            if key not in (*needed, *optional, *_OF_ANY_FORM) and getattr(self, key) != field.default:
                other = f"architecture: {form}" if form in WINDOW_SECONDS else f"model.{form or 'encoder'}"
                raise LowresError(
                    f"`model.{key}` does not go with `{other}`", key=f"model.{key}", fix="remove one, or set it to null"
                )


WHISPER_KEYS = ("language", "language_tokens", "task", "timestamps", "previous_text_share")
CODEC_DEFAULTS = {("train",): ["llm"], ("eval", "metrics"): ["loss"], ("eval", "samples"): 4}
WHISPER_MAX_TOKENS = 448
LLAMA_CPP_WINDOW = "llama.cpp"
# The keys that each form of `model` needs, and those that it may have.
_OF_ANY_FORM = ("trust_remote_code", "new_tokens")
_FORMS = {
    None: (("encoder", "llm"), ("encoder_window", "projector", "system_prompt")),
    "pretrained": (("pretrained",), ("system_prompt", *WHISPER_KEYS)),
    "codec": (("codec", "llm"), ("codebooks",)),
    "ltu-as": (("architecture", "encoder", "llm"), ()),
    "ltu": (("architecture", "llm"), ()),
}
# The longest audio that each of these architectures takes, which is also its default for `data.max_seconds`.
WINDOW_SECONDS = {"ltu-as": 10.0, "ltu": 10.255}


class LoraSpec(Schema):
    rank: PositiveInt = 8
    alpha: PositiveFloat = 16.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    targets: OneOrMore[Name] | None = None


_ONE_OR_LIST = Discriminator(lambda value: UNION_TAG + ("list" if isinstance(value, list) else "one"))
Format = Literal[
    "native", "ltu", "messages", "slam-llm", "nemo", "lhotse", "kaldi", "audiofolder", "commonvoice",
    "csv", "tsv", "parquet", "alpaca", "ms-swift", "speechbrain", "wenet", "fairseq",
]  # fmt: skip
TimeUnit = Literal["seconds", "milliseconds", "samples"]


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it must be a text encoding that Python knows, such as cp1252, gbk or utf-8") from None
    return name


Encoding = Annotated[Name, AfterValidator(_text_encoding)]
Channel = Annotated[int, Field(ge=0, lt=1024)]
ColumnNames = Annotated[
    Annotated[Name, Tag(f"{UNION_TAG}one")] | Annotated[list[Name], Field(min_length=1), Tag(f"{UNION_TAG}list")],
    _ONE_OR_LIST,
]


class Columns(Schema):
    audio: Name | None = None
    prompt: ColumnNames | None = None  # several are joined
    response: ColumnNames | None = None  # several give an example each
    offset: Name | None = None
    duration: Name | None = None
    end: Name | None = None
    time_unit: TimeUnit | None = dumped_if_set(None)
    system: Name | None = dumped_if_set(None)
    language: Name | None = dumped_if_set(None)
    task: Name | None = dumped_if_set(None)
    speaker: Name | None = dumped_if_set(None)


class Source(Schema):
    """One data file, and how to read it."""

    path: Name
    weight: PositiveFloat = 1.0  # how many times each row is used in an epoch
    format: Format | None = None
    columns: Columns | None = None
    audio_root: Name | None = None
    prompt: str | None = None
    encoding: Encoding | None = dumped_if_set(None)
    channel: Channel | None = dumped_if_set(None)


Sources = Annotated[
    Annotated[Name, Tag(f"{UNION_TAG}one")]
    | Annotated[
        list[Annotated[Source, BeforeValidator(lambda item: {"path": item} if isinstance(item, str) else item)]],
        Field(min_length=1),
        Tag(f"{UNION_TAG}list"),
    ],
    _ONE_OR_LIST,
]


class NoiseSpec(Schema):
    path: Name
    # In dB: one value, or the ends of a range.
    snr: Annotated[OneOrMore[Annotated[float, Field(ge=-100, le=100)]], Field(max_length=2)] = Field(
        default=[5.0, 20.0]
    )
    probability: Annotated[float, Field(gt=0, le=1)] = 0.5


class AugmentSpec(Schema):
    speed: Annotated[OneOrMore[Annotated[float, Field(ge=0.5, le=2)]], Field(max_length=16)] = dumped_if_set([1.0])
    noise: NoiseSpec | None = dumped_if_set(None)
    spec_augment: bool = dumped_if_set(False)

    @property
    def uncacheable(self) -> list[str]:
        """The keys that are set and that give a clip other features in each epoch."""
        return [f"data.augment.{key}" for key in ("noise", "spec_augment") if getattr(self, key)]


class DataSpec(Schema):
    train: Sources
    eval: Sources | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = dumped_if_set(None)
    eval_split_by: Name | None = dumped_if_set(None)
    format: Format | None = None
    columns: Columns | None = None
    encoding: Encoding | None = dumped_if_set(None)
    channel: Channel | None = dumped_if_set(None)
    audio_root: Name | None = None
    audio_remap: dict[Name, Name] = Field(default={})
    features: Name | None = None
    allow_commands: bool = False
    prompt: str | None = None
    max_seconds: Annotated[float, Field(ge=0.1)] = 30.0
    max_tokens: PositiveInt = 256
    too_long: Literal["error", "skip", "truncate"] = "error"
    bad_rows: Literal["error", "skip"] = "error"
    empty_responses: Literal["bad", "keep"] = dumped_if_set("bad")
    group_by_audio: bool = False
    augment: AugmentSpec = dumped_if_set(AugmentSpec())

    @property
    def splits(self) -> list[Split]:
        return ["train", "eval"] if self.has_eval else ["train"]

    @property
    def has_eval(self) -> bool:
        return bool(self.eval or self.eval_fraction)

    def sources(self, split: Split) -> list[Source]:
        """Return a split's data files. Options that a file does not set are taken from this section."""
        given = (self.train if self.eval_fraction else getattr(self, split)) or []
        shared = {key: getattr(self, key) for key in Source.model_fields if key not in ("path", "weight")}
        return [
            source.changed(**{key: value for key, value in shared.items() if getattr(source, key) is None})
            for source in ([Source(path=given)] if isinstance(given, str) else given)
        ]


class LearningRates(Schema):
    encoder: PositiveFloat | None = None
    projector: PositiveFloat | None = None
    llm: PositiveFloat | None = None
    decoder: PositiveFloat | None = dumped_if_set(None)


class EvalSpec(Schema):
    steps: PositiveInt | None = None
    metrics: OneOrMore[Metric] = Field(default=DEFAULT_METRICS)
    best: Name = "loss"
    patience: PositiveInt | None = None
    at_start: bool = dumped_if_set(False)
    normalizer: Normalizer = dumped_if_set("default")
    samples: Annotated[int, Field(ge=0, le=64)] = dumped_if_set(0)  # a codec LM's default is in CODEC_DEFAULTS

    @property
    def generation_metrics(self) -> list[Metric]:
        return [metric for metric in get_args(Metric) if metric != "loss" and metric in (*self.metrics, self.best)]


class Stage(Schema):
    format_version: Literal[1] = 1
    model: ModelSpec = ModelSpec()
    task: Name | None = None
    task_args: dict[Name, JsonValue] = Field(default={})
    init_from: Name | None = None
    train: Annotated[list[ModelPart], BeforeValidator(as_list)] = Field(default=[])
    tuning: Tuning | None = None
    lora: LoraSpec = LoraSpec()
    encoder_lora: LoraSpec | None = None
    data: DataSpec
    eval: EvalSpec = EvalSpec()
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    learning_rate: PositiveFloat = 1e-4
    learning_rates: LearningRates = LearningRates()
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    save_steps: PositiveInt | None = None
    save_minutes: PositiveFloat = 30.0
    trackers: Annotated[list[Tracker], BeforeValidator(as_list)] = Field(default=[])
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    output_dir: Name

    def trained_parts(self, tuning: Tuning) -> str:
        """Describe the parts that are trained, for example `projector, llm (LoRA)`."""
        by_lora = {"llm": tuning == "lora", "decoder": tuning == "lora", "encoder": self.encoder_lora is not None}
        return ", ".join(f"{it} ({'LoRA' if by_lora[it] else 'full'})" if it in by_lora else it for it in self.train)

    @property
    def trains_decoder(self) -> bool:
        """Whether the part that `tuning` and `lora` are for is trained: the LLM, or Whisper's decoder."""
        return "llm" in self.train or "decoder" in self.train

    @property
    def whisper_keys(self) -> list[str]:
        """The keys of this stage that are set to something that only Whisper takes."""
        keys = [f"model.{key}" for key in self.model.model_dump(include=set(WHISPER_KEYS))]
        rate = ["learning_rates.decoder"] * bool(self.learning_rates.decoder)
        return ["train"] * ("decoder" in self.train) + keys + rate

    def require_model_or_task(self) -> None:
        """Check that the stage is either a built-in model or a user's task, and has no keys of the other kind."""
        if self.task:
            self._refuse(_NOT_FOR_TASKS, "task", "remove it; a task's own settings go under `task_args`")
            return
        if self.task_args:
            raise LowresError("`task_args` needs a `task`", key="task_args", fix="add `task: my_module:MyTask`")
        for key in ("model", "train"):
            if key not in self.model_fields_set:
                raise LowresError(f"`{key}` is missing", key=key, fix="add it; it has no default")
        if not self.train:
            raise LowresError("`train` is empty", key="train", fix="give it a value")
        if self.eval.best not in get_args(Metric):
            fix = suggest(self.eval.best, get_args(Metric))
            raise LowresError(f"`eval.best` cannot be `{self.eval.best}`", key="eval.best", fix=fix)
        self.model.require_one_form()
        if self.model.codec:
            self._require_keys_of_codec()
        elif self.eval.samples:
            raise LowresError("`eval.samples` is for a model with `model.codec`", key="eval.samples", fix="remove it")

    def _require_keys_of_codec(self) -> None:
        if set(self.train) != {"llm"}:
            raise LowresError("with `model.codec`, only the `llm` is trained", key="train", fix="write `train: [llm]`")
        if self.eval.generation_metrics:
            key = "eval.metrics" if self.eval.best == "loss" else "eval.best"
            raise LowresError("a model that makes audio has no text to score", key=key, fix="set it to `loss`")
        self._refuse(_NOT_FOR_CODECS, "model.codec", "remove it")

    def _refuse(self, keys: Sequence[str], beside: str, fix: str) -> None:
        for key in keys:
            *sections, name = key.split(".")
            owner: Schema = reduce(getattr, sections, self)
            if getattr(owner, name) != type(owner).model_fields[name].default:
                raise LowresError(f"`{key}` does not go with `{beside}`", key=key, fix=fix)

    def require_consistent_data(self) -> None:
        """Check the keys of `data` and `eval` that need one another, or that exclude one another."""
        data, dev_set = self.data, "`data.eval` or `data.eval_fraction`"
        if data.features and self.model.architecture != "ltu-as":
            raise LowresError("`data.features` is for `architecture: ltu-as`", key="data.features", fix="remove it")
        if data.features and data.augment != AugmentSpec():
            raise LowresError("`data.features` cannot be augmented", key="data.augment", fix="remove one of the two")
        sources = [source for split in data.splits for source in data.sources(split)]
        if not self.model.codec and any(it.columns and it.columns.speaker for it in sources):
            fix = "remove it; `data.eval_split_by` and `lowres eval --by` take any column's own name"
            raise LowresError("`data.columns.speaker` is for a model with `model.codec`", key="data.columns", fix=fix)
        if data.eval and data.eval_fraction:
            problem = "`data.eval` names a dev set, and `data.eval_fraction` holds out another"
            raise LowresError(problem, key="data.eval_fraction", fix="remove one, or set it to null")
        if data.eval_split_by and not data.eval_fraction:
            problem = "`data.eval_split_by` needs `data.eval_fraction`"
            raise LowresError(problem, key="data.eval_split_by", fix="add `eval_fraction: 0.1`, or remove it")
        if self.eval.at_start and not data.has_eval:
            raise LowresError("`eval.at_start` needs a dev set", key="eval.at_start", fix=f"set {dev_set}")
        if self.eval.patience and not (self.eval.steps and data.has_eval):
            problem = "`eval.patience` counts evaluations during training, and this stage has none"
            raise LowresError(problem, key="eval.patience", fix=f"set `eval.steps`, and {dev_set}")


_NOT_FOR_TASKS = (
    "model", "train", "tuning", "lora", "encoder_lora", "learning_rates", "eval.metrics", "data.max_tokens",
    "data.features", "eval.normalizer", "data.augment.spec_augment", "eval.samples",
)  # fmt: skip
_NOT_FOR_CODECS = (
    "encoder_lora", "learning_rates.encoder", "learning_rates.projector", "learning_rates.decoder", "eval.normalizer",
    "data.augment.noise", "data.augment.spec_augment",
)  # fmt: skip
