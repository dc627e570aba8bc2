"""Results go to standard output, and everything else to standard error."""

import sys


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def note(text: str) -> None:
    say(f"note: {text}")
