# What the two stages share.
model:
  encoder: openai/whisper-tiny
  encoder_window: trim           # the clips last under a second
  projector: {type: ultravox, stack: 10}
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  system_prompt: ""              # the template's default prompt would be a third of every row
data:
  train: train.jsonl             # written by prepare.py
  prompt: Name the sound.
  max_seconds: 1
  max_tokens: 48
batch_size: 8
