"""`lowres report`: one HTML file about some runs and the stages before them."""
