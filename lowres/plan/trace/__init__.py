"""Run a step on tensors that have shapes and no values, and count the memory."""
