"""Projectors from encoder frames to LLM tokens; one file for each kind."""
