"""Parse arguments and print; one file per command."""
