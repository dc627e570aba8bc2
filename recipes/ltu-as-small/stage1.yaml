extends: base.yaml
train: [projector]
learning_rate: 3e-3
epochs: 3
output_dir: runs/stage1
