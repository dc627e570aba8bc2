"""DeepSpeed ZeRO: shards the optimizer state (stage 1), the gradients (2) and the weights (3) over the ranks."""
