"""One optimizer step, and one pass of evaluation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lowres.data.batching import MemoryBudget, split_step
from lowres.data.index import Example, Index
from lowres.engines.base import Engine, Update
from lowres.tasks.protocol import Task

# Evaluation reads the index this many examples at a time, so that its memory does not grow with the data.
_EVALUATION_CHUNK = 1024


class MicroBatch(NamedTuple):
    batch: Any
    weight: float  # 0 for a batch that only keeps this rank in step with the others
    last: bool


def train_step(
    task: Task[Any], engine: Engine, budget: MemoryBudget | None, examples: Sequence[Example], learning_rate: float
) -> tuple[float, Update]:
    """`examples` are those of all ranks. Returns the mean loss for a target."""
    # Dividing by the whole step's count weights each target the same, however the step is split.
    targets = sum(map(task.count_targets, examples))
    total = torch.zeros((), device=engine.device)
    for batch, weight, last in _micro_batches(task, engine, budget, examples):
        with engine.precision():
            loss = task.loss(engine.model, batch) * (weight / targets)
        engine.backward(loss, last=last)
        total += loss.detach()
        # int8 layers hold their inputs for as long as the graph exists, so it must go before the next is built.
        del loss, batch
    update = engine.step(learning_rate)
    return engine.sum_over_ranks(total).item(), update


@torch.no_grad()
def evaluate(task: Task[Any], engine: Engine, budget: MemoryBudget | None, index: Index) -> dict[str, float]:
    engine.model.eval()
    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for start in range(0, len(index), _EVALUATION_CHUNK):
        examples = index.take(list(range(start, min(start + _EVALUATION_CHUNK, len(index)))))
        # In lockstep on every engine, so that a rank with no examples still learns the metrics' names.
        for batch, weight, _ in _micro_batches(task, engine, budget, examples, lockstep=True):
            with engine.precision():
                for name, tally in task.metrics(engine.model, batch).items():
                    sums[name] += torch.tensor([float(part) for part in tally], dtype=torch.float64) * weight
    engine.model.train()
    totals = {name: engine.sum_over_ranks(sums[name].to(engine.device)) for name in sorted(sums)}
    return {name: (total / count).item() for name, (total, count) in totals.items()}


def _micro_batches(
    task: Task[Any], engine: Engine, budget: MemoryBudget | None, examples: Sequence[Example], *, lockstep: bool = False
) -> Iterator[MicroBatch]:
    sizes = [task.sizes(example) for example in examples]
    shares = split_step(sizes, engine.settings.world_size, engine.settings.micro_batch_size, budget)
    own = shares[engine.rank]
    count = max(map(len, shares)) if lockstep or engine.lockstep else len(own)
    for position in range(count):
        real = position < len(own)
        batch = task.collate([examples[at] for at in own[position]]) if real else task.dummy_batch(min(sizes), 1)
        yield MicroBatch(batch.to(engine.device), float(real), position == count - 1)
        del batch  # before the next is collated
