"""Fill a task's cache on all ranks, before the rest of the model takes the device."""

import gc
import time
from functools import cache
from typing import Any

from lowres.data.decoders import AudioError
from lowres.engines.base import Engine
from lowres.errors import counted
from lowres.plan.plan import Plan
from lowres.tasks.protocol import Cache
from lowres.train.loading import in_background
from lowres.train.reporting import Reporter

# Ranks meet after this many entries each, so that none waits long enough for a collective to time out.
_ROUND = 256


def fill_cache(store: Cache, plan: Plan, engine: Engine, reporter: Reporter) -> None:
    def inputs_of(entry: Any) -> Any:
        try:
            return store.inputs(entry)
        except AudioError:
            if plan.stage.data.bad_rows == "error":
                raise
            return None  # its rows are skipped, and listed, in their steps

    started, added = time.perf_counter(), 0
    entries = store.entries(plan.examples_used())
    module = cache(lambda: store.build(engine.device))
    for start in range(0, len(entries), _ROUND * plan.world_size):
        stop = min(start + _ROUND * plan.world_size, len(entries))
        # Dealt before looking at the disk, which another run may be changing.
        own = {store.key(entry): entry for entry in entries[start + engine.rank : stop : plan.world_size]}
        missing = {key: entry for key, entry in own.items() if key not in store.shards}
        for key, inputs in zip(missing, in_background(inputs_of, missing.values()), strict=True):
            if inputs is not None:
                store.add(key, module(), inputs)
        added += engine.total_of_ranks(len(missing))
        if added and stop < len(entries):
            reporter.progress(f"encoder cache: {stop:,} of {len(entries):,} clips")
    store.shards.flush()
    module.cache_clear()
    gc.collect()
    damaged = engine.total_of_ranks(store.shards.damaged)  # also the wait for every rank's last shard
    store.shards.refresh()
    message = f"the encoder cache had {len(entries) - added:,} of {counted(len(entries), 'clip')}"
    message += f", and {added:,} were encoded" if added else ""
    message += f"; {counted(damaged, 'damaged shard')} had to be rebuilt" if damaged else ""
    details = {"clips": len(entries), "encoded": added, "damaged": damaged, "seconds": time.perf_counter() - started}
    reporter.event("cache", 0, message, **details)
