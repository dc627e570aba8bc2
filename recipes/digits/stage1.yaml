# Stage 1: the projector learns to put speech in the frozen LLM's terms.
extends: base.yaml
train: [projector]
max_steps: 90
learning_rate: 1e-3
warmup_steps: 5
output_dir: runs/stage1
