"""The code that runs in a worker process: the training loop, evaluation and checkpoints."""
