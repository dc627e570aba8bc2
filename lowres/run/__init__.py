"""The run folder: its records, checkpoints, lock and logs."""
