extends: base.yaml
init_from: runs/stage2
train: [encoder, projector, llm]
data:
  train: stage3.json
  max_tokens: 160
learning_rate: 2e-4
epochs: 1
output_dir: runs/stage3
