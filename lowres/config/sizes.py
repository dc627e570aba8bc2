"""Amounts of memory as people write and read them."""

import re

GIB = 2**30
_UNITS = {"kib": 2**10, "mib": 2**20, "gib": GIB, "tib": 2**40, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def parse_bytes(text: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]i?b)", str(text).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError("it must be an amount with its unit, like 22GiB or 900MiB")
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"
