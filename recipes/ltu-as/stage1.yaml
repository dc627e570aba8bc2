extends: base.yaml
# init_from: base-model                  # the authors' base model folder, with the TLTR's initial weights
train: [projector]
data:
  train: stage1.json
learning_rate: 1e-3
epochs: 2
output_dir: runs/stage1
