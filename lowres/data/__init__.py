"""Manifests, audio, the index and the batches."""
