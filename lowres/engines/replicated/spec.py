"""The `EngineSpec` for one process and for DDP."""

from pathlib import Path
from typing import Any

from lowres.engines.spec import FP32, EngineMemory, EngineSpec, ModelSize


class ReplicatedSpec(EngineSpec):
    engine_class = "lowres.engines.replicated.engine:ReplicatedEngine"

    def memory(self, model: ModelSize) -> EngineMemory:
        weights = model.frozen_bytes + model.unshardable_bytes + FP32 * model.trainable
        state = self.settings.optimizer_spec.state_bytes * model.trainable
        # A step needs no more, since the optimizers work in place.
        return EngineMemory(weights, FP32 * model.trainable, state, 0, 0, 0, loading=weights + model.staging_bytes)

    def accelerate_config(self, folder: Path) -> dict[str, Any]:
        return {
            # MULTI_GPU is used on the CPU too: without MPI, MULTI_CPU starts a single process.
            "distributed_type": "MULTI_GPU" if self.has_process_group else "NO",
            "mixed_precision": "no" if self.settings.dtype == "fp32" else self.settings.dtype,
        }
