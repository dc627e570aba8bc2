"""Train on several nodes, and under Slurm."""
