# What the stages share.
model:
  architecture: ltu-as
  encoder: openai/whisper-tiny
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: names.jsonl
batch_size: 8
warmup_steps: 5
