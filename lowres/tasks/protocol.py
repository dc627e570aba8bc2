"""All that the planner, the batcher, the loop and the engines know about what is trained.

Users write the smaller `lowres.Task`, of which `tasks/own` makes one of these.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelPart
from lowres.data.batching import SharedPrefix, Sizes
from lowres.data.checking import CheckedData
from lowres.data.index import Example, Index
from lowres.data.shards import Shards
from lowres.run.folder import TrainedEncoder


class Batch(Protocol):
    def to(self, device: torch.device) -> Self: ...


B = TypeVar("B", bound=Batch)
Made = TypeVar("Made", bound=Batch, covariant=True)


class MetricSum(NamedTuple):
    """A metric's parts, which add up over batches and ranks. The metric is total / count."""

    total: Tensor | float
    count: Tensor | float  # type: ignore[assignment]


class Traits(NamedTuple):
    most_examples: int = 512  # in a micro-batch of `auto`; beyond this a device is no busier
    uniform_layers: bool = False  # like modules in a list are run one after another, so a trace may fold them
    measurable: bool = False  # if it cannot be traced, the planner may load its weights and run it
    generates: bool = False  # `lowres generate` can use the trained model
    higher_is_better: tuple[str, ...] = ()
    random_parts: tuple[ModelPart, ...] = ()  # those that have no pretrained weights
    # With every default filled in, for the run's record:
    lora: LoraSpec | None = None
    trained_encoder: TrainedEncoder | None = None


class MainThreadOnlyError(Exception):
    """From `collate`, which runs in the background: call it again in the main thread."""


class Cache(Protocol):
    """The results of a frozen part of the model, computed before the rest loads. `collate` reads them."""

    @property
    def shards(self) -> Shards: ...

    def entries(self, examples: Iterable[Example]) -> list[Any]:
        """What these examples need, each thing once."""

    def key(self, entry: Any) -> str:
        """It changes whenever the result would."""

    def count_bytes(self, entry: Any) -> int: ...

    def build(self, device: torch.device) -> nn.Module:
        """The frozen part. On `meta`, read no weights."""

    def read(self, entry: Any) -> Any:
        """Raises AudioError for a file that has gone bad since it was checked. It runs in a thread."""

    def collate(self, read: Sequence[Any]) -> Any:
        """One batch of inputs. It runs in a thread."""

    def dummy_inputs(self, sizes: Sizes, count: int) -> Any: ...

    def compute(self, module: nn.Module, inputs: Any) -> Tensor:
        """The pass itself, for tracing. It gives a padded row for each entry."""

    def encode(self, module: nn.Module, inputs: Any) -> Tensor:
        """Start `compute` on the module's device, in the cache's dtype, without waiting for it."""

    def put(self, key: str, entry: Any, result: Tensor) -> object:
        """Add an entry's row of results, now on the CPU, to the shards."""


class Batcher(Protocol[Made]):
    def sizes(self, example: Example) -> Sizes:
        """A batch must need no more memory than one whose examples all have its largest size of each kind."""

    def shared_prefix(self, example: Example) -> SharedPrefix:
        """What a packed batch saves by holding this example together with others."""

    def describe(self, example: Example) -> str:
        """For messages: how the user can find it."""

    def collate(self, examples: Sequence[Example], settings: Settings) -> Made:
        """Raises AudioError for a file that has gone bad since it was checked."""

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> Made:
        """A batch that runs every module, as `count` examples of these sizes would. Reads no data."""


class Predictor(Batcher[B], Protocol[B]):
    """For the metrics that need more than one pass, such as those of generated text."""

    def longest(self, sizes: Sizes) -> Sizes:
        """What an example of these sizes may grow to, for the task's `predict` to be traced at."""

    def records(self, model: nn.Module, batch: B) -> list[dict[str, Any]]:
        """One for each of the batch's examples, to be saved as JSON, with its `file` and `row`."""

    def score(self, record: dict[str, Any]) -> dict[str, MetricSum]: ...


class TaskProtocol(Batcher[B], Protocol[B]):
    traits: Traits

    def read(self, split: Literal["train", "eval"]) -> CheckedData:
        """Check the stage's data, and list its examples."""

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        """The model, the same on every rank, with `requires_grad` on what learns. On `meta`, read no weights."""

    def notes(self) -> list[str]:
        """For the plan."""

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """The parameters, and the buffers that training may change, by the names under which they are saved."""

    def untrained_tensors(self) -> dict[str, Tensor]:
        """Random ones that stay frozen. They are saved with the trained ones, which are of no use without them."""

    def predictor(self) -> Predictor[Any] | None: ...

    def unsupported(self) -> dict[str, str]:
        """The settings that must stay off, each with the reason, which is empty if it goes without saying."""

    def cache(self, settings: Settings) -> Cache | None:
        """None unless `settings.encoder_cache`, with which `build` leaves the cached part out."""

    def sample_batch(self, sizes: Sizes, count: int, settings: Settings) -> B:
        """As `dummy_batch`, but of real examples where it can be."""

    def all_sizes(self, index: Index) -> np.ndarray:
        """A row of `sizes` for each example."""

    def possible_sizes(self) -> list[Sizes]:
        """For planning with no data: sizes from small ones up to the stage's limits."""

    def against_limits(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """For each stage key that limits a length, the value at which each row of sizes would just pass."""

    def count_targets(self, example: Example) -> int:
        """How many terms the example adds to the loss."""

    def loss(self, model: nn.Module, batch: B) -> Tensor:
        """Summed over the batch's targets. Call `model`, not its parts: an engine may have wrapped it."""

    def metrics(self, model: nn.Module, batch: B) -> dict[str, MetricSum]:
        """The same names for every batch."""

    def predict(self, model: nn.Module, batch: B) -> object:
        """The pass that takes the most memory when the trained model is used. It is only traced."""


def changed_by_training(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that learn, and the buffers."""
    return {name: it for name, it in tensors.items() if it.requires_grad or not isinstance(it, nn.Parameter)}
