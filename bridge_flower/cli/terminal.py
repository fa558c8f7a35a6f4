"""How the commands print warnings, results, tables and progress."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from bridge_flower.lab.table import Table


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def print_fields(fields: Mapping[str, object]) -> None:
    """Print each one that is not empty, after its label."""
    for label, text in fields.items():
        if text:
            print(f"{label:<10} {text}", flush=True)


def print_table(table: Table, width: int | None = None) -> None:
    shown = rich.table.Table(box=None, pad_edge=False)
    for place, label in enumerate(table.header):  # a `Text` is never read as markup
        shown.add_column(Text(label), justify="left" if place < table.words else "right")
    shown.columns[0].no_wrap = True
    for row in table.rows:
        shown.add_row(*map(Text, row))
    Console(width=width).print(shown)


@contextmanager
def progress_bar(done: int, total: int | None, description: str = "") -> Iterator[Progress]:
    """Yield a bar with one task. It is disabled where there is no terminal."""
    console = Console(stderr=True)
    # Rich takes a pipe for a terminal where colours are forced, as in many CI logs.
    hidden = not (console.is_terminal and sys.stderr.isatty())
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, disable=hidden) as bar:
        bar.add_task(description, total=total, completed=done)
        yield bar


@contextmanager
def counted_lines(done: int, total: int | None) -> Iterator[Callable[[str], None]]:
    """Yield a function that prints a numbered line, above the bar."""
    with progress_bar(done, total) as bar:

        def show(text: str) -> None:
            bar.advance(bar.task_ids[0])
            count = f"{bar.tasks[0].completed:.0f}" + f"/{total}" * (total is not None)
            bar.console.out(f"{count} {text}", highlight=False)

        yield show
