"""A stock Trainer script. Its only line of lowres is the one that makes the arguments."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer

import lowres

ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(48).reshape(8, 6) * 7 % 300).tolist()]

if __name__ == "__main__":
    source, output, *rest = sys.argv[1:]
    arguments = lowres.training_arguments(
        output_dir=output,
        batch_size=8,
        max_steps=2,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
    )
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(source), arguments, train_dataset=ROWS)
    trainer.train()
    trainer.save_model()
    engine = trainer.model_wrapped
    facts = {
        "engine": type(engine).__name__,
        "zero_stage": getattr(engine, "zero_optimization_stage", int)(),
        "ranks": arguments.world_size,
        "micro_batch": arguments.per_device_train_batch_size,
        "rest": rest,
    }
    Path(output, f"rank{arguments.process_index}.json").write_text(json.dumps(facts))
