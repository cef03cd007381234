"""The parts of a report, as plain text and numbers, and the files that they become."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

from dropac.data.logs.escaping import escape

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def files(self) -> dict[str, bytes]:
        text = io.StringIO()
        rows = ([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows)
        csv.writer(text).writerows([self.columns, *rows])
        return {f"{self.name}.csv": text.getvalue().encode(errors="replace")}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    pdf: bytes
    numbers: Table | None = None
    """What it shows, where the page has no table of that."""

    def files(self) -> dict[str, bytes]:
        images = {f"{self.name}.png": self.png, f"{self.name}.pdf": self.pdf}
        return images | (self.numbers.files() if self.numbers else {})


@dataclass(frozen=True)
class Section:
    heading: str
    parts: Sequence[str | Picture | Table]
    """Text is a paragraph."""

    def files(self) -> dict[str, bytes]:
        return {name: data for part in self.parts if not isinstance(part, str) for name, data in part.files().items()}
