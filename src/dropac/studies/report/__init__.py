"""Compares runs on one self-contained page, with each figure and table as a file beside it."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dropac.studies.report.files import replace_report, require_folder
from dropac.studies.report.finding import find_runs
from dropac.studies.report.groups import Results, gather
from dropac.studies.report.page import html_page
from dropac.studies.report.sections import all_sections, cautions, overview

__all__ = ["WrittenReport", "make_report", "write_report"]

_PAGE = "report.html"


class WrittenReport(NamedTuple):
    page: Path
    files: list[Path]
    results: Results
    overview: str
    cautions: list[str]


def write_report(paths: Sequence[Path], out: Path, title: str) -> Path:
    """Reports on the runs and monitor files at any depth under `paths`, into the folder `out`. Gives the page."""
    return make_report(paths, out, title).page


def make_report(paths: Sequence[Path], out: Path, title: str) -> WrittenReport:
    """As `write_report`, for a caller that also wants what the report found."""
    out = Path(out)
    require_folder(out)
    runs, unreadable = find_runs([Path(path) for path in paths])
    for omission in unreadable:
        warnings.warn(f"{omission.reason} The report goes without it.", stacklevel=2)
    results = gather(runs, unreadable)
    parts, summary, caveats = all_sections(results), overview(results), cautions(results)
    files = {name: data for section in parts for name, data in section.files().items()}
    files[_PAGE] = html_page(title, summary, caveats, parts)
    replace_report(out, files)
    return WrittenReport(out / _PAGE, [out / name for name in files], results, summary, caveats)
