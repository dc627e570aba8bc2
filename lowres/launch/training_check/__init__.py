"""`lowres doctor --train`: train a tiny model on this machine's devices, and compare it with a plain loop."""
