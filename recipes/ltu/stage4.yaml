extends: base.yaml
init_from: runs/stage3
train: [encoder, projector, llm]
data:
  train: stage4.json
learning_rate: 1e-4
epochs: 1
output_dir: runs/stage4
