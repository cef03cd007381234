"""What every source is turned into: flat columns that can be read as numbers or as text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.errors import InputError
from dropac.inference.fields import tidy

TRUTH_WORDS = {"true": 1, "false": 0}


@dataclass(frozen=True)
class Text:
    """A column as its distinct texts and each row's index into them. An empty cell is ""."""

    labels: list[str]
    codes: NDArray[np.int64]

    @classmethod
    def of(cls, cells: Sequence[Any]) -> "Text":
        written, codes = _factorise("" if cell is None else str(cell) for cell in cells)
        labels, merged = _factorise(map(tidy, written))
        return cls(labels, merged[codes])

    def rows_where(self, marks: Sequence[object]) -> NDArray[np.bool_]:
        """Spreads one mark for each label over the rows."""
        return np.array(marks, dtype=bool)[self.codes]


class Table(ABC):
    """Columns in the source's order of rows."""

    names: list[str]
    """As `column_name` spells them, with nested fields flattened. A name may occur twice."""
    notes: tuple[str, ...] = ()

    @abstractmethod
    def load(self, names: Sequence[str]) -> int:
        """Gets ready to read these columns, and returns the number of rows."""

    @abstractmethod
    def numbers(self, name: str) -> NDArray[np.float64]:
        """NaN for an empty cell, and infinity for one that holds anything but a finite number."""

    @abstractmethod
    def text(self, name: str) -> Text: ...

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        return f"Row {row} (counting from 0)"

    def refuse(self, name: str, bad: NDArray[np.bool_], remedy: str) -> None:
        """Raises for the first row that `bad` marks, if there is one."""
        if bad.any():
            raise self.error(name, int(bad.argmax()), remedy)

    def error(self, name: str, row: int, remedy: str) -> InputError:
        text = self.text(name)
        cell = text.labels[text.codes[row]]
        content = f"holds {cell[:60]!r}" if cell else "is empty"
        return InputError(f"{self.place(row)}, column {name!r}, {content}. {remedy}")


def _factorise(texts: Iterable[str]) -> tuple[list[str], NDArray[np.int64]]:
    code_of: dict[str, int] = {}
    codes = np.fromiter((code_of.setdefault(text, len(code_of)) for text in texts), np.int64)
    return list(code_of), codes
