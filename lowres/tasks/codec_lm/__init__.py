"""A causal LM that continues a text with the tokens of a codec, and so makes audio."""
