"""Print results to standard output, and everything else to standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def note(text: str) -> None:
    say(f"note: {text}")


@contextmanager
def progress_bar(verb: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. A terminal gets a bar, and a log gets a line now and then."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, printed_at = Console(stderr=True, soft_wrap=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task(verb, total=total)

    def advance(amount: float) -> None:
        nonlocal printed_at
        bar.advance(task, amount)
        if not console.is_terminal and time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            say(f"{verb} {int(bar.tasks[0].completed):,} of {total:,} ({bar.tasks[0].percentage:.0f}%)")

    with bar if console.is_terminal else nullcontext():
        yield advance


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
