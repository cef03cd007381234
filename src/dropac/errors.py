"""The errors that a user can remedy. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class DropacError(Exception):
    """A fault whose message names its cause and its remedy."""


class InputError(DropacError, ValueError):
    """An option, environment, array or file that dropac cannot use."""


class TrainingError(DropacError, RuntimeError):
    """A run that cannot go on."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that offers the closest known name; empty if none is close."""
    closest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f"{purpose} needs the {extra!r} extra. In dropac's source folder, run: pip install '.[{extra}]'")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, extra) from error


def fault_in_words(fault: BaseException | None) -> str:
    if fault is None:
        return "Its process was told to stop."
    # A fault from another process comes as a RuntimeError that names the original's type.
    named = isinstance(fault, DropacError) or type(fault) is RuntimeError
    return str(fault) if named else f"{type(fault).__name__}: {fault}"
