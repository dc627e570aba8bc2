"""Engines, which run a training step on one process or several: DDP and DeepSpeed ZeRO."""
