"""Results go to standard output; everything else to standard error."""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

_result_streams: list[TextIO] = []


def say(text: str) -> None:
    print(text, file=sys.stderr)


def show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")


@contextmanager
def results_only() -> Iterator[None]:
    """Sends whatever else is printed, by an environment for instance, to standard error."""
    _result_streams.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _result_streams.pop()


def print_result(result: dict[str, Any], words: Sequence[str | None], as_json: bool) -> None:
    text = json.dumps(result) if as_json else "\n".join(filter(None, words))
    print(text, file=_result_streams[0] if _result_streams else None)


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"


def with_interval(value: float, interval: Sequence[float] | None) -> str:
    return number(value) + (f" (95% interval {number(interval[0])} to {number(interval[1])})" if interval else "")
