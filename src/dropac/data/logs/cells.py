"""Reads a column as numbers, flags or categories, and refuses the first cell that is not one."""

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.escaping import looks_like_number, unescape
from dropac.data.logs.table import TRUTH_WORDS, Table, Text
from dropac.inference.fields import label_key

_FLAGS = {**TRUTH_WORDS, "1": 1, "0": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}
_LARGEST = float(np.finfo(np.float32).max)

NEEDS_NUMBER = (
    "It must be a finite number, such as -1234.5, with no unit or thousands separator. If the file's "
    "decimal mark was mistaken, give --decimal."
)
NEEDS_VALUE = "Fill it in, or leave out its episode."


def finite_numbers(table: Table, name: str, *, may_be_empty: bool = False) -> NDArray[np.float64]:
    numbers = table.numbers(name)
    table.refuse(name, np.isinf(numbers), NEEDS_NUMBER)
    table.refuse(name, np.abs(numbers) > _LARGEST, "That is too large for float32. Rescale the column.")
    if not may_be_empty:
        table.refuse(name, np.isnan(numbers), NEEDS_VALUE)
    return numbers


def all_whole(numbers: NDArray[np.float64]) -> bool:
    return bool(np.isfinite(numbers).all() and (numbers == np.rint(numbers)).all())


def all_exact_integers(numbers: NDArray[np.float64]) -> bool:
    """Whole, and small enough that float64 has kept every digit."""
    return all_whole(numbers) and bool((np.abs(numbers) < 2**53).all())


def flags(table: Table, name: str) -> NDArray[np.bool_]:
    numbers = table.numbers(name)
    if np.isinf(numbers).any():
        text = table.text(name)
        numbers = np.array([_FLAGS.get(label.lower(), -1) for label in text.labels], float)[text.codes]
    table.refuse(name, (numbers != 0) & (numbers != 1), "It must be true or false, or 1 or 0.")
    return numbers == 1


def holds_text(table: Table, name: str) -> bool:
    """Whether the column holds words. One that mixes words with numbers is refused."""
    numbers = table.numbers(name)
    if not np.isinf(numbers).any():
        return False
    remedy = f"If the column holds categories, give --categorical {name}."
    if np.isfinite(numbers).any():
        table.refuse(name, np.isinf(numbers), f"Other rows hold numbers. {NEEDS_NUMBER} {remedy}")
    text = table.text(name)
    unread = text.rows_where([looks_like_number(label) for label in text.labels])
    table.refuse(name, unread, f"{NEEDS_NUMBER} {remedy}")
    return True


def categories(table: Table, name: str) -> Text:
    """The column's texts in sorted order, so that the order of the rows does not count."""
    text = sorted_text(table, name)
    first_spelling: dict[str, str] = {}
    for code, label in enumerate(text.labels):
        other = first_spelling.setdefault(label_key(label).rstrip("."), label)
        if other != label:
            remedy = f"Other rows hold {other!r}. Spell one thing one way, and two things apart."
            table.refuse(name, text.codes == code, remedy)
    return text


def sorted_text(table: Table, name: str) -> Text:
    text = table.text(name)
    table.refuse(name, text.rows_where([not label for label in text.labels]), NEEDS_VALUE)
    plain = [unescape(label) for label in text.labels]
    rank = {label: code for code, label in enumerate(sorted(set(plain)))}
    return Text(list(rank), np.array([rank[label] for label in plain])[text.codes])
