# Stage 1: LoRA adapts the decoder. The encoder is frozen, so each clip is encoded only once.
model:
  pretrained: openai/whisper-small
  language: de                   # a row's own `language` wins
  timestamps: false              # turn it on for segments of long recordings
train: [decoder]
# With dropout, each cross-attention adapter would keep its own copy of the encoder's 1,500 frames.
lora: {rank: 16, alpha: 32, dropout: 0, targets: [q_proj, k_proj, v_proj, out_proj, fc1, fc2]}
data:
  train: corpus/train.tsv        # Common Voice, or a CSV with the columns `audio` and `text`
  eval: corpus/dev.tsv
  too_long: skip                 # training clips over 30 s are listed, and left out
batch_size: 16
epochs: 3
learning_rate: 1e-3
warmup_steps: 20
output_dir: runs/stage1
