extends: base.yaml
init_from: runs/stage1
train: [encoder, projector, llm]         # `encoder` means the TLTR; Whisper stays frozen
data:
  train: stage2.json
learning_rate: 1e-4
epochs: 2
output_dir: runs/stage2
