task: wakeword_task:WakeWord
task_args:
  positive: positive*            # the names of the files that hold the wake word
  negative_weight: 1.0           # raise it for fewer false accepts, and less recall
data:
  train: [positive_train.npy, negative_train.npy]
  eval: [positive_test.npy, validation_stream.npy]
eval: {steps: 500}
batch_size: 256
max_steps: 2000
learning_rate: 1e-3
warmup_steps: 100
output_dir: runs/features
