extends: base.yaml
init_from: runs/stage2
train: [encoder, projector, llm]
data:
  train:
    - questions.jsonl
    - {path: names.jsonl, weight: 2}
  eval: test-names.jsonl
  group_by_audio: true
batch_size: 32
learning_rate: 1e-3
learning_rates: {encoder: 3e-5, projector: 1e-4}
epochs: 1
output_dir: runs/stage3
