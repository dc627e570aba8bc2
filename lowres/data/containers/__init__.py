"""Readers for the file types that hold rows. Each yields numbered records, which a layout then interprets."""
