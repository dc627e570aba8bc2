"""Decide how a stage runs under a profile, and say so."""
