"""Audio encoders; one file for each family."""
