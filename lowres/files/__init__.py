"""Paths, text files, atomic writes, and the Hugging Face cache."""
