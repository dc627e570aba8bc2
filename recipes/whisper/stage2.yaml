# Stage 2: LoRA adapts the encoder too, which matters most for new sounds, voices and microphones.
extends: stage1.yaml
init_from: runs/stage1
train: [encoder, decoder]
encoder_lora: {rank: 16, alpha: 32, dropout: 0, targets: [q_proj, v_proj]}
epochs: 1
learning_rate: 3e-4
output_dir: runs/stage2
