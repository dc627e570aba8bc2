"""Tasks that users write: the class that they extend, and what makes a full task of it."""
