# Stage 2: the projector goes on learning, and LoRA adapts the LLM.
extends: base.yaml
init_from: runs/stage1
train: [projector, llm]
lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [q_proj, v_proj]}
max_steps: 50
learning_rate: 3e-4
warmup_steps: 5
output_dir: runs/stage2
