# Stage 1: only the projector learns.
extends: base.yaml
train: [projector]
epochs: 2
learning_rate: 1e-3
warmup_steps: 3
output_dir: runs/stage1
