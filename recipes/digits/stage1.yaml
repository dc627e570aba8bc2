# Stage 1: the projector learns to map speech to the frozen LLM's embeddings.
extends: base.yaml
train: [projector]
max_steps: 90
learning_rate: 1e-3
warmup_steps: 5
output_dir: runs/stage1
