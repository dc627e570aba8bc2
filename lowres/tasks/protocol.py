"""The task protocol: all that the planner and the training loop know about what is trained.

Users write the smaller `lowres.Task`, which `tasks/user/adapter.py` adapts to this protocol.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.data.batching import SharedPrefix, Sizes
from lowres.data.checking import CheckedData
from lowres.data.index import Example, Index
from lowres.data.shards import Shards
from lowres.run.lineage import StageOutput
from lowres.scoring.scorer import Scorer


class Batch(Protocol):
    def to(self, device: torch.device) -> Self: ...


B = TypeVar("B", bound=Batch)
B_co = TypeVar("B_co", bound=Batch, covariant=True)


class MetricSum(NamedTuple):
    """Both parts are summed over batches and ranks. The metric is then total / count."""

    total: Tensor | float
    count: Tensor | float  # type: ignore[assignment]


class MainThreadOnlyError(Exception):
    """Raised by `collate`, which runs in a background thread, to be called again in the main thread."""


class Collator(Protocol[B_co]):
    def collate(self, examples: Sequence[Example], settings: Settings) -> B_co:
        """Make a batch on the CPU. Raises AudioError for a file that has gone bad since it was checked."""

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> B_co:
        """Make a batch that runs every module, as `count` examples of these sizes would, without reading data."""


class TaskProtocol(Collator[B], Protocol[B]):
    """What every task has. Anything that only some tasks need belongs in `TaskOptions`."""

    @property
    def options(self) -> "TaskOptions": ...

    def read(self, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        """Check and index the stage's data. An example's `targets` is the number of terms that it adds to the loss.

        `earlier` is a run's table of recordings, for `data.checking.check`.
        """

    def sizes(self, example: Example) -> Sizes:
        """The lengths that decide its memory. A batch must cost no more than if padded to the largest of each."""

    def all_sizes(self, index: Index) -> np.ndarray:
        """One row of `sizes` for each example."""

    def possible_sizes(self) -> list[Sizes]:
        """Sizes from small ones up to the stage's limits, for planning without data."""

    def describe(self, example: Example) -> str:
        """Say where the user can find the example, for messages."""

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        """Build the same model on every rank, with `requires_grad` on what learns. On `meta`, read no weights."""

    def stored_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """The parameters, and the buffers that training may change, by the names under which they are saved."""

    def loss(self, model: nn.Module, batch: B) -> Tensor:
        """The loss, summed over the batch's targets. Call `model`, not its parts: an engine may have wrapped it."""

    def metrics(self, model: nn.Module, batch: B) -> dict[str, MetricSum]:
        """The metrics that one forward pass gives. Every batch must give the same names."""


class Cache(Hashable, Protocol):
    """The outputs of a frozen part of the model. They are computed before the rest loads, and `collate` reads them."""

    is_part_of_model: bool  # without the cache, the task's `build` includes the frozen part

    @property
    def shards(self) -> Shards: ...

    def entries(self, examples: Iterable[Example]) -> list[Any]:
        """The distinct inputs, such as clips, that these examples need."""

    def key(self, entry: Any) -> str:
        """A key that changes whenever the entry's output would."""

    def count_bytes(self, entry: Any) -> int: ...

    def dummy_bytes(self, sizes: Sizes) -> int:
        """The bytes of the entry of an example of these sizes."""

    def build(self, device: torch.device) -> nn.Module:
        """Build the frozen part. On `meta`, read no weights."""

    def read(self, entry: Any) -> Any:
        """Read an entry, in a background thread. Raises AudioError for a file that has gone bad."""

    def collate(self, read: Sequence[Any]) -> Any:
        """Make one batch of inputs, in a background thread."""

    def dummy_inputs(self, sizes: Sizes, count: int) -> Any: ...

    def compute(self, module: nn.Module, inputs: Any) -> Tensor:
        """Run the forward pass, which gives a padded row for each entry. The planner traces this."""

    def encode(self, module: nn.Module, inputs: Any) -> Tensor:
        """Start `compute` on the module's device, in the cache's dtype, without synchronizing the device."""

    def put(self, key: str, entry: Any, result: Tensor) -> None:
        """Add an entry's row of outputs, which is on the CPU, to the shards."""


class Predictor(Collator[B], Protocol[B]):
    """Generates outputs in evaluation: text for the metrics that one forward pass cannot give, or samples."""

    max_rows: int  # evaluation generates for this many rows at most, spread over the dev set

    def longest(self, sizes: Sizes) -> Sizes:
        """The sizes that an example may grow to while its output is generated."""

    def passes(self, sizes: Sizes) -> int:
        """The passes through the model that an example takes, if its output is as long as its reference."""

    def largest_pass(self, model: nn.Module, batch: Any) -> object:
        """Run the pass that takes the most memory in generation, on one of the task's batches. It is only traced."""

    def records(self, model: nn.Module, batch: B) -> list[tuple[Example, dict[str, Any]]]:
        """Generate a record for each example, to be saved as JSON."""

    def scorer(self) -> Scorer | None:
        """Make a scorer for one evaluation's records, unless they are only saved."""


class PretrainedFiles(NamedTuple):
    total_bytes: int = 0
    streamed_dtype: torch.dtype | None = None  # of the weights that streaming maps; in any other, they are converted
    spared_weights: int = 0  # with `stored_in_nf4`: those of the streamable layers that are not quantized


class TaskOptions(NamedTuple):
    """What only some tasks have. Each default means that the task does without."""

    max_micro_batch: int = 512  # for `micro_batch_size: auto`; a larger one is no faster
    uniform_layers: bool = False  # similar modules in a list run one after another, so a trace may fold them
    measurable: bool = False  # if a pass cannot be traced, the planner may load the weights and run it
    higher_is_better: tuple[str, ...] = ()
    unsupported: Mapping[str, str] = {}  # settings that must stay off, each with the reason to give the user, if any
    recorded: Mapping[str, Any] = {}  # fields of the run's `ModelRecord` that the task needs to rebuild its model
    # More such fields, given the training data, if there is any, and the output of `init_from`.
    recorded_of_data: Callable[[Index | None, StageOutput | None], Mapping[str, Any]] = lambda *_: {}
    predictor: Predictor[Any] | None = None
    # With `encoder_cache`: the same object for settings that give the same outputs. `build` may leave its part out.
    cache: Callable[[Settings], Cache | None] = lambda _: None
    # With `packing`: the part of an example that a micro-batch computes once for all the examples that have it.
    shared_prefix: Callable[[Example], SharedPrefix] | None = None
    # Given rows of sizes, maps each stage key that limits a length to the value that each row needs.
    limits: Callable[[np.ndarray], dict[str, np.ndarray]] = lambda _: {}
    # Notes for the plan, given its settings and the output of `init_from`.
    notes: Callable[[Settings, StageOutput | None], Iterable[str]] = lambda *_: ()
    # The files of the models that the task starts from, as far as their configs tell.
    pretrained_files: Callable[[], PretrainedFiles] = PretrainedFiles
    # The stage key of a model whose files are in NF4 already, which is then the only quantization.
    stored_in_nf4: str | None = None
    # Raises if the loaded model does not compute what the task takes it to. It runs once, before training.
    check_model: Callable[[nn.Module, Settings, torch.device], None] | None = None
    # Random tensors that stay frozen. They are saved with the trained ones, which are useless without them.
    untrained_tensors: Callable[[], dict[str, Tensor]] = dict


def changed_by_training(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Select the trainable parameters and the buffers."""
    return {name: it for name, it in tensors.items() if it.requires_grad or not isinstance(it, nn.Parameter)}


def positions_with_sizes(task: TaskProtocol[Any], index: Index, sizes: Sequence[int]) -> np.ndarray:
    return np.flatnonzero((task.all_sizes(index) == sizes).all(axis=1))
