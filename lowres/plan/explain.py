"""A plan, for people."""

from pathlib import Path

from lowres.config.locations import shown
from lowres.config.sizes import format_bytes
from lowres.errors import counted
from lowres.plan.plan import Plan


def describe(plan: Plan) -> str:
    stage, counts = plan.stage, plan.parameters
    how = "LoRA" if plan.tuning == "lora" else "full"
    parts = " and ".join(f"llm ({how})" if part == "llm" else part for part in stage.train)
    start = f", from {shown(Path(stage.init_from))}" if stage.init_from else ""
    rows = {
        "model": f"{stage.model.encoder} + {stage.model.projector.type} projector + {stage.model.llm}",
        "trains": f"{parts}: {counts.trainable:,} of {counts.total:,} parameters{start}",
        "data": f"{counted(plan.train_data.examples, 'example')}; {counted(plan.steps, 'step')} of {stage.batch_size}",
        "engine": f"{plan.engine} on {plan.world_size} x {plan.device}, {plan.dtype}, {plan.optimizer}",
        "settings": f"micro-batch {plan.micro_batch_size}, quantization {plan.quantization}, offload {plan.offload}, "
        f"gradient checkpointing {'on' if plan.gradient_checkpointing else 'off'}",
        "memory": f"{format_bytes(plan.memory.available_bytes)} a device; the need is not predicted",
        "output": shown(plan.run.path),
    }
    return "\n".join(f"  {name:<9}{text}" for name, text in rows.items())
