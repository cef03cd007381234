"""The folder of each combination in a study: readable, safe on any file system, and its own."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_SELF_EXPLAINING = ("env", "algo", "preset", "variant", "target", "noise")
_LONGEST_BYTES = 120


def folder_names(all_marks: Sequence[Mapping[str, Any]]) -> list[str]:
    """Such as Hopper-v5_sac_dr_gaussian-3. Names that are long or would coincide end in a digest of their values."""
    names = [_readable(marks) for marks in all_marks]
    uses = Counter(name.casefold() for name in names)
    return [
        name if uses[name.casefold()] == 1 and len(name.encode()) < _LONGEST_BYTES else _with_digest(name, marks)
        for name, marks in zip(names, all_marks, strict=True)
    ]


def in_words(value: Any) -> str:
    if isinstance(value, list):
        return "x".join(map(in_words, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={in_words(item)}" for name, item in sorted(value.items())) or "none"
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def safe(text: str) -> str:
    """One part of a path, whatever the text."""
    return re.sub(r"[^\w.-]+", "-", re.sub(r"\.{2,}", "-", text)).strip(".-") or "x"


def _readable(marks: Mapping[str, Any]) -> str:
    """The order is fixed, so that rearranging the file moves no run."""
    parts = [in_words(marks[name] or "clean") for name in _SELF_EXPLAINING if name in marks]
    parts += [f"{name}-{in_words(marks[name])}" for name in sorted(marks.keys() - _SELF_EXPLAINING)]
    return "_".join(map(safe, parts))


def _with_digest(name: str, marks: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(repr(sorted(marks.items())).encode()).hexdigest()[:10]
    return f"{name.encode()[:_LONGEST_BYTES].decode(errors='ignore')}_{digest}"
