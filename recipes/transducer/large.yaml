task: transducer_task:Transducer
task_args:
  words: ./words.txt             # one word per line
  width: 512
  layers: 18
  max_labels: 100
data:
  train: train.jsonl
  max_seconds: 20.48             # 512 frames
batch_size: 64
epochs: 20
learning_rate: 2.5e-4
warmup_steps: 4000
output_dir: runs/large
