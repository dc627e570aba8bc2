"""Tasks, which define the model, the data and the loss: the built-in audio-LLM task, and those that users write."""
