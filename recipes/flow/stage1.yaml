task: flow_task:Flow
task_args: {width: 128, layers: 2, max_text_bytes: 400}
data:
  train: train.jsonl             # any manifest: the text is the condition
  eval: test.jsonl
  max_seconds: 10                # with max_text_bytes, this bounds the memory of an example
  too_long: truncate
eval: {steps: 100}
batch_size: 16
max_steps: 200
learning_rate: 2e-3
warmup_steps: 10
output_dir: runs/stage1
