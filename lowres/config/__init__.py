"""The schemas of stages and profiles, their YAML, and the GPU catalogue."""
