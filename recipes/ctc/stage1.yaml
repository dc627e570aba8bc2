task: ctc_task:Ctc
task_args:
  pretrained: facebook/wav2vec2-base-960h
  # alphabet: ""                 # for another language; if it is empty, a dry run lists the data's characters
data:
  train: cuts_train.jsonl.gz     # Lhotse cuts, or any other manifest
  eval: cuts_dev.jsonl.gz
  max_seconds: 35
eval: {steps: 500, best: wer}
batch_size: 32
epochs: 2
learning_rate: 2e-5
warmup_steps: 100
output_dir: runs/stage1
