# What the stages share. The architecture sets the prompt template, and includes the prompt in the loss.
model:
  architecture: ltu
  llm: lmsys/vicuna-7b-v1.1
lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [q_proj, v_proj]}
data:
  max_tokens: 108
  too_long: truncate                     # as published: clips at 10.255 s, text at max_tokens
  # audio_remap: {/their/audio: /my/audio}
batch_size: 256
warmup_steps: 100
schedule: linear
