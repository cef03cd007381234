"""Spreadsheets: Excel's and OpenDocument's workbooks."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from dropac.data.logs.options import DecimalMark, ReadOptions, listed
from dropac.data.logs.table import Field, FieldTable, Records, Table, check_size, refuse_total_row
from dropac.errors import InputError, did_you_mean
from dropac.inference.fields import column_name

_HEAD_ROWS = 50
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+\s*")


class _Sheet(NamedTuple):
    contents: CalamineSheet
    header: int
    """The header's row, from 0."""
    names_outcome: bool
    """Whether the header names the reward or the cost."""


def workbook_table(path: Path, options: ReadOptions) -> Table:
    """Reads the sheet that holds the log. A formula gives the value that was saved with it, and an error a gap."""
    knows_merges = path.suffix.lower() != ".ods"
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=knows_merges) for name in _names(workbook, options)
            ]
    except CalamineError as error:
        raise InputError(f"Cannot read {path}: {error}. Open it, and save it again with no password.") from error
    sheet = _chosen([found for each in sheets if (found := _with_header(each, options))])
    table = _table(sheet, _rows(sheet, knows_merges), options.decimal)
    if len(sheets) > 1:
        table.notes.add(f"The sheet {sheet.contents.name!r} is read. To read another, give --sheet.")
    return table


def _names(workbook: CalamineWorkbook, options: ReadOptions) -> list[str]:
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if options.sheet is None:
        return names
    if found := [name for name in names if column_name(name) == column_name(options.sheet)]:
        return [options.sheet] if options.sheet in found else found
    raise InputError(
        f"The workbook has no sheet {options.sheet!r}.{did_you_mean(str(options.sheet), names)} "
        f"Give --sheet with one of: {listed(names)}."
    )


def _with_header(contents: CalamineSheet, options: ReadOptions) -> _Sheet | None:
    """The header is the row with the most words among those that name the reward, or else among all. None if empty."""
    check_size(contents.total_height, contents.total_width)
    head = contents.to_python(skip_empty_area=False, nrows=_HEAD_ROWS)
    words = [[column_name(cell) for cell in row if isinstance(cell, str) and cell.strip()] for row in head]
    if not any(words):
        return None
    named = [at for at, row in enumerate(words) if len(row) > 1 and not set(row).isdisjoint(options.outcome_names)]
    return _Sheet(contents, max(named or range(len(words)), key=lambda at: len(words[at])), bool(named))


def _chosen(sheets: list[_Sheet]) -> _Sheet:
    """Returns the one sheet that names the reward. If none does, the largest serves to say what columns there are."""
    if not sheets:
        raise InputError("The log is empty. Give one with a header and a row for each step.")
    named = [sheet for sheet in sheets if sheet.names_outcome]
    if len(named) > 1:
        sizes = ", ".join(f"{each.contents.name!r} ({each.contents.height:,} rows)" for each in named)
        raise InputError(f"Several sheets could be the log: {sizes}. Name one with --sheet, or put all in one sheet.")
    return max(named or sheets, key=lambda sheet: sheet.contents.height * sheet.contents.width)


def _rows(sheet: _Sheet, knows_merges: bool) -> list[list[Any]]:
    """Returns the sheet's rows. A cell that is merged over several rows belongs to each of them."""
    rows = sheet.contents.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.contents.merged_cell_ranges if knows_merges else ():
        last = min(bottom, sheet.header) if top <= sheet.header else bottom
        for row in rows[top + 1 : last + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _table(sheet: _Sheet, rows: list[list[Any]], decimal: DecimalMark | None) -> Table:
    header = list(map(_plain, rows[sheet.header]))
    steps = {number: row for number, row in enumerate(rows, 1) if number > sheet.header + 1 and _is_filled(row)}
    fields: list[Field] = []
    for place, heading in enumerate(header):
        cells = [_plain(row[place], decimal) for row in steps.values()]
        if heading is not None or any(cell is not None for cell in cells):
            fields += Records.of_column(f"unnamed_{place}" if heading is None else str(heading), cells).fields()
    table = FieldTable(fields, row_numbers=list(steps), headings=[each for each in header if each is not None])
    refuse_total_row(table[name] for name in table.names if steps)
    if any(map(_is_filled, rows[: sheet.header])):
        table.notes.add(f"Rows above the header, which is row {sheet.header + 1}, are not read.")
    return table


def _is_filled(row: Sequence[Any]) -> bool:
    return any(not isinstance(cell, str) or cell.strip() for cell in row)


def _plain(cell: Any, decimal: DecimalMark | None = None) -> Any:
    """A workbook stores every number as a float, and an empty cell as empty text."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if decimal == "," and isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    if hasattr(cell, "total_seconds"):
        return cell.total_seconds()
    return None if cell == "" else cell
