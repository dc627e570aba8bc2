"""The built-in task: an audio-LLM learns to answer a prompt about a clip."""
