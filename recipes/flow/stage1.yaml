task: flow_task:Flow
task_args: {codec: kyutai/mimi, width: 128, layers: 2}
data:
  train: train.jsonl             # any manifest; it needs a column of text, which may be empty
  eval_fraction: 0.1
  empty_responses: keep
  max_seconds: 30                # this bounds the memory of an example
  too_long: truncate
eval: {steps: 200}
batch_size: 32
max_steps: 2000
learning_rate: 2e-3
warmup_steps: 50
output_dir: runs/stage1
