"""What the keys of a record mean. Each layout turns a record into a `Row`."""
