"""Fill a task's cache on all ranks, before the rest of the model is loaded onto the device."""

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

# Ranks synchronize after this many entries each, so that no collective waits long enough to time out.
_ENTRIES_PER_ROUND = 256
# A GPU encodes faster than one thread decodes. On the CPU, more threads would only slow the encoder.
_DECODING_THREADS = {"cpu": 1, "cuda": 4}


def fill_cache(store: Cache, plan: Plan, engine: Engine, reporter: Reporter) -> None:
    started, added, batch_size = time.perf_counter(), 0, plan.clips_at_a_time
    entries = store.entries(plan.examples_used())
    module = cache(lambda: store.build(engine.device))
    for start in range(0, len(entries), _ENTRIES_PER_ROUND * plan.world_size):
        stop = min(start + _ENTRIES_PER_ROUND * plan.world_size, len(entries))
        # Split the entries among ranks before checking the disk, which another run may be changing.
        assigned = {store.key(entry): entry for entry in entries[start + engine.rank : stop : plan.world_size]}
        missing = {key: entry for key, entry in assigned.items() if key not in store.shards}
        count = len(missing)
        # The module is built before any thread decodes: loading a model changes the default dtype for all threads.
        while missing and not _encode_all(store, module(), missing, plan, batch_size):
            batch_size //= 2
            print(f"rank {engine.rank} ran out of memory, and now encodes {batch_size} at a time", flush=True)
            gc.collect()  # the failed pass's tensors are held by its traceback's cycles
            cuda.empty_cache()
        added += engine.all_reduce_sum(count)
        if added and stop < len(entries):
            reporter.progress(f"encoder cache: {stop:,} of {len(entries):,} clips")
    store.shards.flush()
    module.cache_clear()
    gc.collect()
    damaged = engine.all_reduce_sum(store.shards.damaged)  # this also waits for every rank's last shard
    store.shards.refresh()
    message = f"the encoder cache had {len(entries) - added:,} of {counted(len(entries), 'clip')}"
    message += f", and {added:,} were encoded" if added else ""
    message += f"; {counted(damaged, 'damaged shard')} had to be rebuilt" if damaged else ""
    details = {"clips": len(entries), "encoded": added, "damaged": damaged, "seconds": time.perf_counter() - started}
    reporter.event("cache", 0, message, **details)


def _encode_all(store: Cache, module: nn.Module, missing: dict[str, Any], plan: Plan, batch_size: int) -> bool:
    """Encode and store the `missing` entries, and remove each from the dict. Return False on OOM."""

    def load(keys: list[str]) -> tuple[list[str], Any]:
        read = {}
        for key in keys:
            try:
                read[key] = store.read(missing[key])
            except AudioError:
                # With `bad_rows: skip`, the rows of this clip are logged later, in their training steps.
                if plan.stage.data.bad_rows == "error":
                    raise
        return list(read), store.collate(list(read.values())) if read else None

    def put(keys: list[str], results: Tensor) -> None:
        for key, result in zip(keys, results, strict=True):
            store.put(key, missing.pop(key), result)

    # Batch clips of similar length together, longest first.
    keys = sorted(missing, key=lambda key: -store.count_bytes(missing[key]))
    batches = [keys[at : at + batch_size] for at in range(0, len(keys), batch_size)]
    running: tuple[list[str], Tensor] | None = None
    try:
        for loaded, inputs in in_background(load, batches, _DECODING_THREADS[plan.device]):
            if not loaded:
                continue
            # Synchronize once per batch. The device then encodes this batch while the previous one is written.
            finished = running and (running[0], running[1].cpu())
            del running  # free its device memory for the next batch
            running = loaded, store.encode(module, inputs)
            if finished:
                put(*finished)
    except RuntimeError as error:
        if batch_size == 1 or not cuda.is_out_of_memory(error):
            raise
        if cause := cuda.library_memory_error(error):
            print(cause, flush=True)
        return False
    if running:
        put(running[0], running[1].cpu())
    return True
