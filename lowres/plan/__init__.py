"""Decide how a stage runs under a profile, and explain the decision."""
