"""Encoders, projectors, language models, LoRA and quantization."""
