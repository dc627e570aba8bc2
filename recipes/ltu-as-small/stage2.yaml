extends: base.yaml
init_from: runs/stage1
train: [encoder, projector, llm]
learning_rate: 2e-3
learning_rates: {encoder: 3e-4}
epochs: 14
output_dir: runs/stage2
