"""The console, table style and number format that all views share."""

from rich import box
from rich.console import Console
from rich.table import Column, Table


def create_console(*, stderr: bool = False) -> Console:
    """Create a console without markup, because printed names come from users and sites."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def create_table(first_header: str, *headers: str) -> Table:
    """Create a table whose first column is left-aligned and whose others are right-aligned."""
    columns = (Column(header, justify="right", overflow="fold") for header in headers)
    first_column = Column(first_header, overflow="fold")
    return Table(first_column, *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
