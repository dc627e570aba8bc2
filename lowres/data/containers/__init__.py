"""The kinds of file that hold rows. Each gives numbered records, which a layout then reads."""
