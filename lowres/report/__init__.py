"""`lowres report`: one HTML file about a run and the stages before it."""
