"""Launch many plans on a GPU: the real one with --cuda, and otherwise a simulated one for each plan's dtype."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.many_plans import launch_together

# Between them they take both of packing's paths: FlashAttention in bf16, and blocks in fp16 and fp32.
CARDS = {"fp32": "h100-80g", "bf16": "h100-80g", "fp16": "v100-32g"}


def gpu_profile(dtype="fp32", **settings):
    return {"device": "cuda", "gpu": CARDS[dtype], "dtype": dtype, "optimizer": "sgd", "micro_batch_size": 3} | settings


def launch_on(gpu, plans, extras=None):
    """Returns a function that fails, with the reason, unless the plan that it is given has finished."""
    groups = {}
    for plan in plans:
        groups.setdefault((plan.device, CARDS[plan.dtype], plan.zero_stage > 0), []).append(plan)
    real = not gpu(CARDS["fp32"])
    each = 8 if real else len(plans)
    parts = [group[at : at + each] for group in groups.values() for at in range(0, len(group), each)]

    def launch(part):
        return launch_together(part, gpu(CARDS[part[0].dtype]) if part[0].device == "cuda" else None, extras)

    with ThreadPoolExecutor(len(parts) if real else 1) as threads:
        outputs = {
            plan.run.path: output
            for part, output in zip(parts, threads.map(launch, parts), strict=True)
            for plan in part
        }

    def finished(plan):
        error = plan.run.path / "error.txt"
        assert not error.exists(), error.read_text()
        assert plan.run.finished, outputs[plan.run.path]
        return plan

    return finished
