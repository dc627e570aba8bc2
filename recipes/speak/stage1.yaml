model:
  codec: kyutai/mimi
  codebooks: 4                   # 50 tokens a second; the default, 8, sounds better and takes twice as long
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
train: [llm]
lora: {rank: 16, alpha: 32, dropout: 0, targets: all-linear}
data:
  train: train.jsonl             # any manifest: a row's text is the input, and its clip the target
  eval: test.jsonl
  max_seconds: 3
  max_tokens: 32
batch_size: 16
epochs: 8
learning_rate: 2e-3
warmup_steps: 20
output_dir: runs/stage1
