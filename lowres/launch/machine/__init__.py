"""Check that this machine can run a profile."""
