"""Stages, profiles and the other files that lowres reads."""
