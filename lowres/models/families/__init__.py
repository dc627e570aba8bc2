"""The families of audio-LLMs. Each is split into an encoder, a projector and a causal LM."""
