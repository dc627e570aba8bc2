extends: base.yaml
# init_from: base-model                  # the authors' base folder, which holds the first weights of the encoder
train: [projector]
data:
  train: stage1.json
learning_rate: 1e-3
epochs: 2
output_dir: runs/stage1
