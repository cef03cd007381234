"""Results go to standard output; everything else to standard error."""

import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any


def say(text: str) -> None:
    print(text, file=sys.stderr)


def show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")


def print_result(result: dict[str, Any], words: Sequence[str | None], as_json: bool) -> None:
    print(json.dumps(result) if as_json else "\n".join(filter(None, words)))


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"


def with_interval(value: float, interval: Sequence[float] | None) -> str:
    return number(value) + (f" (95% interval {number(interval[0])} to {number(interval[1])})" if interval else "")
