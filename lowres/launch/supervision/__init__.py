"""Start the workers, watch them, and restart them when they run out of memory."""
