"""Load this rank's micro-batches in the background, while earlier ones are computed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, tee
from typing import Any, NamedTuple, TypeVar

import torch

from lowres.config.settings import Settings
from lowres.data.batching import Limits, SharedPrefix, Sizes, split_step
from lowres.data.decoders import AudioError
from lowres.data.index import Example
from lowres.engines.base import Engine
from lowres.tasks.protocol import Collator, MainThreadOnlyError, TaskProtocol

T = TypeVar("T")
R = TypeVar("R")


class MicroBatch(NamedTuple):
    batch: Any
    weight: float  # 0 for a dummy batch, which only keeps this rank in lockstep with the others
    last: bool
    skipped: list[tuple[Example, AudioError]]


class Step(NamedTuple):
    examples: Sequence[Example]  # of all ranks
    parts: list[list[Example]]  # the examples in each of this rank's micro-batches
    micro_batches: Iterator[MicroBatch]  # must be exhausted before the next step is requested


class _Part(NamedTuple):
    examples: list[Example]  # empty for a dummy batch
    dummy_sizes: Sizes


def load_steps(
    task: TaskProtocol[Any],
    collator: Collator[Any],
    engine: Engine,
    limits: Limits,
    steps: Iterable[Sequence[Example]],
    *,
    lockstep: bool,
) -> Iterator[Step]:
    """Yield this rank's part of each step. With `lockstep`, dummy batches even out the ranks' micro-batch counts."""
    settings = engine.settings

    def split(examples: Sequence[Example]) -> list[_Part]:
        sizes = [task.sizes(example) for example in examples]
        shares = split_step(sizes, settings.world_size, *limits, prefixes_of(task, examples, settings))
        local = shares[engine.rank]
        dummies: list[list[int]] = [[]] * (max(map(len, shares)) - len(local) if lockstep else 0)
        return [_Part([examples[at] for at in positions], min(sizes)) for positions in local + dummies]

    def collate(part: _Part) -> MicroBatch:
        examples = part.examples
        skipped: list[tuple[Example, AudioError]] = []
        while examples:
            try:
                return MicroBatch(collator.collate(examples, settings), 1.0, False, skipped)
            except AudioError as error:
                # If each example can be read alone, the error is intermittent. Skip all, since retries might never end.
                bad = _unreadable(collator, examples, settings) or [(example, error) for example in examples]
            skipped += bad
            examples = [example for example in examples if all(example is not other for other, _ in bad)]
        return MicroBatch(collator.dummy_batch(part.dummy_sizes, 1, settings), 0.0, False, skipped)

    def to_device(collated: MicroBatch, *, last: bool) -> MicroBatch:
        return collated._replace(batch=collated.batch.to(engine.device), last=last)

    def device_batches(parts: list[_Part]) -> Iterator[MicroBatch]:
        for number in range(1, len(parts) + 1):
            yield to_device(next(batches), last=number == len(parts))

    current, upcoming = tee((examples, split(examples)) for examples in steps)
    mapper = in_background if settings.background_loading else map
    batches = mapper(collate, (part for _, parts in upcoming for part in parts))
    for examples, parts in current:
        yield Step(examples, [part.examples for part in parts], device_batches(parts))


def _unreadable(task: Collator[Any], examples: list[Example], settings: Settings) -> list[tuple[Example, AudioError]]:
    found = []
    for example in examples:
        try:
            task.collate([example], settings)
        except AudioError as error:
            found.append((example, error))
    return found


def prefixes_of(task: TaskProtocol[Any], examples: Sequence[Example], settings: Settings) -> list[SharedPrefix] | None:
    prefix_of = task.options.shared_prefix
    return list(map(prefix_of, examples)) if prefix_of and settings.shares_prefixes else None


def in_background(function: Callable[[T], R], items: Iterable[T], threads: int = 1) -> Iterator[R]:
    """Like `map`, but threads work ahead. An error is raised in order, after all the results before it."""
    remaining = iter(items)
    torch.get_num_threads()  # initializes this thread's count before the pool's threads set theirs
    # A second pool of OpenMP threads would slow down all of the main thread's operations.
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        started = deque((item, pool.submit(function, item)) for item in islice(remaining, threads + 1))
        while started:
            item, future = started.popleft()
            started.extend((item, pool.submit(function, item)) for item in islice(remaining, 1))
            yield function(item) if isinstance(future.exception(), MainThreadOnlyError) else future.result()
