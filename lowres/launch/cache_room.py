"""Whether the disk has room for a stage's encoder cache."""

from lowres.config import locations
from lowres.config.sizes import format_bytes
from lowres.data.shards import room_under
from lowres.plan.plan import Plan


def cache_shortfall(plan: Plan) -> str | None:
    folder = locations.encoder_cache()
    room = room_under(folder)
    if not plan.cache_bytes or plan.cache_bytes <= room:
        return None
    # Only now is it worth finding out which clips are there already, which takes torch.
    from lowres.tasks.selection import open_task

    cache = open_task(plan.stage, plan.record.lora, plan.record.encoder).cache(plan)
    assert cache
    entries = cache.entries(plan.examples_used())
    needed = sum(cache.count_bytes(entry) for entry in entries if cache.key(entry) not in cache.shards)
    if needed <= room:
        return None
    return (
        f"the encoder cache needs {format_bytes(needed)} more, and can have {format_bytes(room)} in {folder}, "
        "so clips are encoded on the fly; XDG_CACHE_HOME moves the cache, and `lowres cache clear` empties it"
    )
