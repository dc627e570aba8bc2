"""Tasks that users write: `lowres.Task`, and its adapter to the task protocol."""
