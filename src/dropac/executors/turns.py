"""Lets the threads of one process run one at a time, in a fixed order."""

import threading
from collections import deque


class Turns:
    """A lock that goes to the thread that has waited longest.

    A plain lock often goes back to the thread that has just released it. A member of a population would then run ahead
    of the others until all of them had to wait for the device.
    """

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[threading.Lock] = deque()
        """A gate for each thread that wants a turn. The first is that of the thread that runs."""

    def acquire(self) -> None:
        self._join().acquire()

    def release(self) -> None:
        with self._guard:
            self._queue.popleft()
            if self._queue:
                self._queue[0].release()

    def pass_on(self) -> None:
        """Gives each waiting thread a turn, and then goes on."""
        gate = self._join()
        self.release()
        gate.acquire()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _join(self) -> threading.Lock:
        """Returns a gate that opens when all the threads before it have had their turns."""
        gate = threading.Lock()
        with self._guard:
            if self._queue:
                gate.acquire()
            self._queue.append(gate)
        return gate
