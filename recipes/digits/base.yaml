# What the two stages share.
model:
  encoder: openai/whisper-tiny
  encoder_window: trim           # the clips last about half a second, so Whisper's 30 s would be nearly all padding
  projector: {type: ultravox, stack: 5}
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  system_prompt: ""              # the template's default prompt would be a third of every row
data:
  train: train.jsonl             # written by prepare.py
  prompt: Which digit is spoken?
  max_seconds: 3
  max_tokens: 64
batch_size: 16
