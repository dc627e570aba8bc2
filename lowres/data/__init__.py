"""Read manifests and audio, index the examples, and split them into steps and micro-batches."""
