"""What the user says about a log that the log does not say itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

from dropac.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_log`."""

    columns: Mapping[str, str]
    obs: tuple[str, ...]
    categorical: tuple[str, ...]
    one_step: bool
    ends: str | None
    time_limit: int | None
    actions: str | None
    decimal: str | None

    def __post_init__(self) -> None:
        _check_choice("--ends", self.ends, "terminated", "truncated")
        _check_choice("--actions", self.actions, "discrete", "continuous")
        _check_choice("--decimal", self.decimal, ".", ",")
        if self.time_limit is not None and not (isinstance(self.time_limit, Integral) and self.time_limit > 0):
            raise InputError(f"--time-limit is {self.time_limit!r}. Give a whole number of steps, 1 or more.")
        if self.one_step and self.time_limit not in (None, 1):
            raise InputError("--one-step and --time-limit contradict each other. Give one of them.")


def _check_choice(flag: str, value: str | None, first: str, second: str) -> None:
    if value not in (None, first, second):
        raise InputError(f"{flag} is {value!r}. Give {first!r} or {second!r}.")
