"""Ctrl-C, SIGTERM and SIGHUP: each stops a run, but only after it has been saved."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

Handler = Callable[[int, FrameType | None], None]

_ECHO_SECONDS = 0.1
"""Shells and `timeout` pass a signal on, so one request to stop may arrive twice within this time."""


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that stop a run. SIGHUP is not among them under `nohup`, or on Windows."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of stop signals received so far, and acts on the first one when the block ends.

    The handler only takes note, so that the block can stop at a point where its work can be saved.
    A second Ctrl-C or SIGTERM raises at once, for an environment that hangs.
    """
    received: list[int] = []
    first_times: dict[int, float] = {}

    def note(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        is_repeat = now - first_times.setdefault(number, now) > _ECHO_SECONDS
        if is_repeat and number in (signal.SIGINT, signal.SIGTERM):
            _unwind(number, frame)
        received.append(number)

    with _handled_by(note):
        yield received
    if received:
        handler = signal.getsignal(received[0])
        (handler if callable(handler) else _unwind)(received[0], None)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Makes every stop signal raise an exception in the block, so that it cleans up as it ends."""
    previous_hook = sys.unraisablehook

    def send_again(unraisable: Any) -> None:
        # Python drops an exception raised in a garbage collector's callback, and JAX has one.
        stop = unraisable.exc_value
        if isinstance(stop, KeyboardInterrupt | _Terminated):
            number = stop.number if isinstance(stop, _Terminated) else signal.SIGINT
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = send_again
    try:
        with _handled_by(_unwind):
            yield
    finally:
        sys.unraisablehook = previous_hook


class _Terminated(SystemExit):
    """Exits with the status that a shell gives to a process that this signal ended."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else _Terminated(number)


@contextmanager
def _handled_by(handler: Handler) -> Iterator[None]:
    """Python lets only the main thread handle signals, so in another thread this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in stop_signals() if in_main_thread}
    try:
        yield
    finally:
        for number, earlier_handler in previous.items():
            signal.signal(number, earlier_handler)
