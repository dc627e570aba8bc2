"""Fill a task's cache on all ranks, before the rest of the model takes the device."""

import gc
import time
from functools import cache
from typing import Any

from torch import Tensor, nn

from lowres.data.decoders import AudioError
from lowres.device import cuda
from lowres.engines.base import Engine
from lowres.errors import counted
from lowres.plan.plan import Plan
from lowres.tasks.protocol import Cache
from lowres.train.dataloader import in_background
from lowres.train.reporting import Reporter

# Ranks meet after this many entries each, so that none waits long enough for a collective to time out.
_ROUND = 256
# A GPU encodes faster than one thread decodes. On the CPU, more threads would only slow the encoder.
_DECODING_THREADS = {"cpu": 1, "cuda": 4}


def fill_cache(store: Cache, plan: Plan, engine: Engine, reporter: Reporter) -> None:
    started, added, at_a_time = time.perf_counter(), 0, plan.clips_at_a_time
    entries = store.entries(plan.examples_used())
    module = cache(lambda: store.build(engine.device))
    for start in range(0, len(entries), _ROUND * plan.world_size):
        stop = min(start + _ROUND * plan.world_size, len(entries))
        # Dealt before looking at the disk, which another run may be changing.
        own = {store.key(entry): entry for entry in entries[start + engine.rank : stop : plan.world_size]}
        missing = {key: entry for key, entry in own.items() if key not in store.shards}
        count = len(missing)
        # Built before any thread decodes, since loading a model changes torch's default dtype for all threads.
        while missing and not _encode_all(store, module(), missing, plan, at_a_time):
            at_a_time //= 2
            print(f"rank {engine.rank} ran out of memory, and now encodes {at_a_time} at a time", flush=True)
            gc.collect()  # the failed pass's tensors are held by its traceback's cycles
            cuda.empty_cache()
        added += engine.all_reduce_sum(count)
        if added and stop < len(entries):
            reporter.progress(f"encoder cache: {stop:,} of {len(entries):,} clips")
    store.shards.flush()
    module.cache_clear()
    gc.collect()
    damaged = engine.all_reduce_sum(store.shards.damaged)  # also the wait for every rank's last shard
    store.shards.refresh()
    message = f"the encoder cache had {len(entries) - added:,} of {counted(len(entries), 'clip')}"
    message += f", and {added:,} were encoded" if added else ""
    message += f"; {counted(damaged, 'damaged shard')} had to be rebuilt" if damaged else ""
    details = {"clips": len(entries), "encoded": added, "damaged": damaged, "seconds": time.perf_counter() - started}
    reporter.event("cache", 0, message, **details)


def _encode_all(store: Cache, module: nn.Module, missing: dict[str, Any], plan: Plan, at_a_time: int) -> bool:
    """Store the `missing` entries, and take each out of it. False if a smaller batch must be tried."""

    def load(keys: list[str]) -> tuple[list[str], Any]:
        read = {}
        for key in keys:
            try:
                read[key] = store.read(missing[key])
            except AudioError:
                # If they are to be skipped, its rows are listed in their steps.
                if plan.stage.data.bad_rows == "error":
                    raise
        return list(read), store.collate(list(read.values())) if read else None

    def put(keys: list[str], results: Tensor) -> None:
        for key, result in zip(keys, results, strict=True):
            store.put(key, missing.pop(key), result)

    # Clips of like length go together, and the longest first.
    keys = sorted(missing, key=lambda key: -store.count_bytes(missing[key]))
    batches = [keys[at : at + at_a_time] for at in range(0, len(keys), at_a_time)]
    running: tuple[list[str], Tensor] | None = None
    try:
        for loaded, inputs in in_background(load, batches, _DECODING_THREADS[plan.device]):
            if not loaded:
                continue
            # One wait for each batch. The device then works on the next while the last is written.
            finished = running and (running[0], running[1].cpu())
            del running  # its memory is needed
            running = loaded, store.encode(module, inputs)
            if finished:
                put(*finished)
    except RuntimeError as error:
        if at_a_time == 1 or not cuda.is_out_of_memory(error):
            raise
        if cause := cuda.library_memory_error(error):
            print(cause, flush=True)
        return False
    if running:
        put(running[0], running[1].cpu())
    return True
