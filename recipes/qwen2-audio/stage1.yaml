model:
  pretrained: Qwen/Qwen2-Audio-7B-Instruct
train: [projector, llm]
lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [q_proj, v_proj]}
data:
  train: train.jsonl
  # eval: dev.jsonl
batch_size: 32
epochs: 1
learning_rate: 1e-4
output_dir: runs/stage1
