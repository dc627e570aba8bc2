"""The kinds of audio-LLM. Each is taken apart into an encoder, a projector and a causal LM."""
