"""One process, and DDP: every rank holds the whole model."""
