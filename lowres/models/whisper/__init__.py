"""Whisper as an encoder-decoder: its vocabulary, its module and its decoding."""
