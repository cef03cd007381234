"""What commands print. Results go to standard output, and everything else to standard error."""

import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

_CLOSED_PIPE_STATUS = 141
"""What a shell reports for a program that SIGPIPE ended."""
_result_streams: list[TextIO] = []


def say(text: str) -> None:
    """Prints progress or a note, on standard error."""
    print(text, file=sys.stderr)


def show_warnings_plainly() -> None:
    """Prints each later warning as one line, without its source file."""
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")


@contextmanager
def results_only(owns_process: bool) -> Iterator[None]:
    """Keeps standard output for `print_result`, and sends whatever else is printed to standard error.

    Args:
        owns_process: Whether to redirect C code and child processes too. That is never undone, because C libraries
            flush their buffers only when the process exits.
    """
    stream = sys.stdout
    if owns_process:
        stream = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors=stream.errors)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _result_streams.append(stream)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _result_streams.pop()


@contextmanager
def exit_if_pipe_closes(stream: TextIO) -> Iterator[None]:
    """Exits in silence if the reader of `stream`, such as `head`, has gone."""
    try:
        try:
            yield
        finally:
            stream.flush()
    except BrokenPipeError:
        # Python flushes the stream once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(_CLOSED_PIPE_STATUS)


def print_result(result: dict[str, Any], words: Sequence[str | None], as_json: bool) -> None:
    """Prints `result` as strict JSON, with null for NaN and infinity, or else the lines of `words` that have text."""
    from dropac.runs.folder import strict_json

    text = strict_json(result) if as_json else "\n".join(filter(None, words))
    stream = _result_streams[0] if _result_streams else sys.stdout
    with exit_if_pipe_closes(stream):
        print(text, file=stream)


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), numbers_from: int | None = 1) -> str:
    """Returns aligned columns of plain text, which is never wrapped or cut.

    Args:
        rows: The cells of each row.
        header: The columns' titles, if they have any.
        numbers_from: The index of the first column to align on the right; None aligns all on the left.
    """
    from rich.console import Console
    from rich.table import Table

    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    for column in [] if numbers_from is None else grid.columns[numbers_from:]:
        column.justify = "right"
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def number(value: float) -> str:
    """Returns `value` with about four significant digits."""
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:z.4g}"


def with_interval(value: float, interval: Sequence[float] | None) -> str:
    """Returns `value`, followed by its interval if it has one."""
    return number(value) + (f" (95% interval {number(interval[0])} to {number(interval[1])})" if interval else "")
