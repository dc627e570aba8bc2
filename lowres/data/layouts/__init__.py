"""Layouts, which know what the keys of a record mean. Each one turns a record into a `Row`."""
