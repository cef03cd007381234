"""Ctrl-C and SIGTERM, put off until the run is at a point where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and acts on the first when the block ends.

    An exception raised inside JAX may be swallowed or disguised, so the handler only takes note. A second
    Ctrl-C stops at once, for an environment that hangs.
    """
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        handler = previous[signal.Signals(received[0])]
        if callable(handler):
            handler(received[0], None)
        else:
            # SIGTERM's default would end the process without closing its environments.
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
