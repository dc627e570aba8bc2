"""Rows laid end to end with no padding, and the two ways in which attention keeps them apart."""
