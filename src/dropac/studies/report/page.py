"""The HTML page. All text passes through `_tag`, which escapes it."""

import base64
import html
import itertools
from collections.abc import Iterator, Sequence
from importlib import resources

from dropac.studies.report.content import Cell, Picture, Section, Table
from dropac.studies.report.drawing import DPI

_MOST_OPEN_ROWS = 24
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PNG_WIDTH = slice(16, 20)


class _Markup(str):
    """Text that is HTML already."""


def html_page(title: str, overview: str, cautions: Sequence[str], sections: Sequence[Section]) -> bytes:
    numbers = itertools.count(1)
    links = [_tag("a", section.heading, href=f"#{_anchor(section)}") for section in sections]
    body = [
        _tag("h1", title),
        _tag("p", overview),
        *([_tag("ul", *(_tag("li", words) for words in cautions), class_="cautions")] if cautions else []),
        _tag("nav", *links),
        *(_section(section, numbers) for section in sections),
    ]
    head = _Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    style = _Markup(resources.files(__package__).joinpath("page.css").read_text("utf-8"))
    document = _tag(
        "html", _tag("head", head, _tag("title", title), _tag("style", style)), _tag("body", *body), lang="en"
    )
    return f"<!doctype html>\n{document}\n".encode(errors="replace")


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    written = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, _Markup) else html.escape(child) for child in children)
    return _Markup(f"<{name}{written}>" + ("" if name == "img" else f"{inside}</{name}>"))


def _anchor(section: Section) -> str:
    return section.heading.lower().replace(" ", "-")


def _section(section: Section, numbers: Iterator[int]) -> _Markup:
    parts = [
        _figure(part, next(numbers))
        if isinstance(part, Picture)
        else _table(part)
        if isinstance(part, Table)
        else _tag("p", part)
        for part in section.parts
    ]
    return _tag("section", _tag("h2", section.heading), *parts, id=_anchor(section))


def _figure(picture: Picture, number: int) -> _Markup:
    # On a narrow screen a figure scrolls, and does not shrink until its text is unreadable.
    inches = int.from_bytes(picture.png[_PNG_WIDTH]) / DPI
    size = f"max-width: {inches * 110:.0f}px; min-width: {inches * 64:.0f}px"
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    image = _tag("div", _tag("img", src=source, alt=picture.caption, style=size), class_="scrolls")
    files = _tag("span", ", ".join(picture.files()), class_="files")
    return _tag("figure", image, _tag("figcaption", _tag("b", f"Figure {number}."), f" {picture.caption} ", files))


def _table(table: Table) -> _Markup:
    kinds = ["text" if isinstance(cell, str) else "number" for cell in table.rows[0]]

    def row(tag: str, cells: Sequence[Cell]) -> _Markup:
        return _tag("tr", *(_tag(tag, _shown(cell), class_=kind) for cell, kind in zip(cells, kinds, strict=True)))

    body = _tag("tbody", *(row("td", cells) for cells in table.rows))
    grid = _tag("div", _tag("table", _tag("thead", row("th", table.columns)), body), class_="scrolls")
    summary = _tag("summary", f"{table.name}.csv ({len(table.rows):,} row{'s' * (len(table.rows) > 1)})")
    return _tag("details", summary, grid, **({"open": ""} if len(table.rows) <= _MOST_OPEN_ROWS else {}))


def _shown(cell: Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}"
    return (
        f"{cell:.1f}"
        if abs(cell) >= 10
        else f"{cell:z.3f}"
        if abs(cell) >= 0.01 or abs(cell) < 1e-12
        else f"{cell:.2g}"
    )
