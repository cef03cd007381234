"""The types that an option may have, and the check that names the option when its value does not fit.

Loading a policy runs this check, so it uses the standard library alone.
"""

import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from dropac.errors import InputError


class Rule(NamedTuple):
    """A condition on a number, and the words for it."""

    holds: Callable[[float], bool]
    words: str


Count = Annotated[int, Rule(lambda x: x >= 1, "1 or more")]
Whole = Annotated[int, Rule(lambda x: x >= 0, "0 or more")]
Positive = Annotated[float, Rule(lambda x: 0 < x < math.inf, "above 0")]
NonNegative = Annotated[float, Rule(lambda x: 0 <= x < math.inf, "0 or more")]
Finite = Annotated[float, Rule(math.isfinite, "finite")]
Fraction = Annotated[float, Rule(lambda x: 0 <= x <= 1, "between 0 and 1")]
Rate = Annotated[float, Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")]
Cap = Annotated[float, Rule(lambda x: x > 0, "above 0")]

_ACCEPTED: dict[type, tuple[Any, str]] = {
    int: (numbers.Real, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "true or false"),
    str: (str, "text"),
    dict: (Mapping, "a table of names and values"),
    tuple: (list | tuple, "a list"),
}


def checked(name: str, value: Any, kind: Any) -> Any:
    """Returns `value` converted to the annotated type `kind`, or raises an error that names the option."""
    origin = typing.get_origin(kind) or kind
    parts = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else checked(name, value, parts[0])
    if origin is Annotated:
        base, rule = parts
        value = checked(name, value, base)
        _require(rule.holds(value), name, rule.words, value)
        return value
    if origin is Literal:
        _require(value in parts, name, f"one of {', '.join(parts)}", value)
        return value
    accepted, words = _ACCEPTED[origin]
    # Python counts True as a number, and an option must not.
    _require(isinstance(value, accepted) and isinstance(value, bool) == (origin is bool), name, words, value)
    if origin is int:
        _require(value % 1 == 0, name, words, value)
    if origin is tuple:
        _require(len(value) > 0, name, "a list of one or more", value)
        return tuple(checked(name, item, parts[0]) for item in value)
    return origin(value)


def _require(holds: bool, name: str, words: str, value: Any) -> None:
    if not holds:
        raise InputError(f"{name} must be {words}, not {value!r}.")
