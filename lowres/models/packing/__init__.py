"""Sequence packing: rows concatenated without padding, and two attention backends that keep the rows separate."""
