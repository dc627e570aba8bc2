"""Export a trained model as a folder to share, which works without the run folder."""
