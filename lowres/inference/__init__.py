"""Use a trained model: generate answers, or export it."""
