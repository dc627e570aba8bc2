task: wakeword_task:WakeWord
task_args:
  positive: positive*            # the names of the folders that hold the wake word
  negative: negative*            # and of those that hold any other sound
  negative_weight: 1.0           # raise it for fewer false accepts, and less recall
data:
  train: [positive_train, negative_train]
  eval: [positive_test, negative_test]
eval: {steps: 100}
batch_size: 16
max_steps: 400                   # for some 600 clips; raise it with the data
learning_rate: 2e-3
warmup_steps: 20
output_dir: runs/stage1
