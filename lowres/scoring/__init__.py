"""Compare answers with their references. Imports no torch."""
