# A small transducer that learns the spoken digits.
task: transducer_task:Transducer
task_args:
  words: [zero, one, two, three, four, five, six, seven, eight, nine]
  max_labels: 1
data:
  train: train.jsonl
  eval: test.jsonl
  max_seconds: 3
batch_size: 32
epochs: 30
learning_rate: 2e-3
warmup_steps: 30
output_dir: runs/stage1
