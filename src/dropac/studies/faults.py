"""What ended a run, in one line."""

from dropac.errors import DropacError


def fault_in_words(fault: BaseException | None) -> str:
    if fault is None:
        return "Its process was told to stop."
    # A fault from another process comes as a RuntimeError that names the original's type.
    named = isinstance(fault, DropacError) or type(fault) is RuntimeError
    return str(fault) if named else f"{type(fault).__name__}: {fault}"
