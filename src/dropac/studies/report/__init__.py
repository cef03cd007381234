"""Compares runs on one self-contained page, with each figure and table as a file beside it."""

import base64
import hashlib
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2

from dropac.errors import InputError
from dropac.inference.archive import write_atomically
from dropac.runs.folder import write_json
from dropac.studies.report import sections
from dropac.studies.report.groups import Results, group_runs
from dropac.studies.report.runs import find_runs

__all__ = ["WrittenReport", "make_report", "write_report"]

_PAGE = "report.html"
_CHECKSUMS = ".dropac-report.json"
"""The name and checksum of each file that a report wrote. A file that has changed since is the user's."""


class WrittenReport(NamedTuple):
    """A report's files, and what it found."""

    page: Path
    files: list[Path]
    results: Results
    overview: str
    cautions: list[str]


def write_report(paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], title: str) -> Path:
    """Writes a report, and returns the path of its page.

    Args:
        paths: Folders that hold, at any depth, dropac's runs or Stable-Baselines3's monitor files.
        out: The folder to write. An earlier report in it is replaced, and other files are left alone.
        title: The page's heading.
    """
    return make_report([Path(path) for path in paths], Path(out), title).page


def make_report(paths: Sequence[Path], out: Path, title: str) -> WrittenReport:
    """Does the same as `write_report`, and also returns what the report found."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and a report is a folder of files. Choose another --out.")
    runs, unreadable = find_runs(paths)
    for unscored in unreadable:
        warnings.warn(f"{unscored.reason} The report leaves it out.", stacklevel=2)
    results = group_runs(runs, unreadable)
    overview = sections.overview(results)
    cautions = sections.cautions(results)
    content = sections.all_sections(results)
    files = {name: data for section in content for name, data in section.files().items()}
    page = _template().render(title=title, overview=overview, cautions=cautions, sections=content)
    files[_PAGE] = page.encode(errors="replace")
    replace_report(out, files)
    return WrittenReport(out / _PAGE, [out / name for name in files], results, overview, cautions)


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` into `out`, in place of an earlier report's files and of nothing else."""
    earlier = _earlier_files(out)
    for name in files:
        if name not in earlier and os.path.lexists(out / name):
            raise InputError(
                f"{out / name} was not written by a report, or has been edited since, so it is not overwritten. "
                "Move it, or choose another --out."
            )
    # Both reports' files are listed first, so that the next report can clear up if this one is interrupted.
    write_json(out / _CHECKSUMS, [*earlier.items(), *((name, _checksum(data)) for name, data in files.items())])
    for name, data in files.items():
        write_atomically(out / name, partial(Path.write_bytes, data=data))
    for name in earlier.keys() - files.keys():
        (out / name).unlink()


def _earlier_files(out: Path) -> dict[str, str]:
    """Returns the checksum of each file in `out` that is still as a report wrote it."""
    if not (out / _CHECKSUMS).exists():
        return {}
    # Only names that are in the folder count, so that no entry can lead out of it.
    present = [path.name for path in out.iterdir() if path.is_file() and not path.is_symlink()]
    try:
        listed = [(name, checksum) for name, checksum in json.loads((out / _CHECKSUMS).read_bytes()) if name in present]
    except (ValueError, TypeError) as error:
        raise InputError(f"{out / _CHECKSUMS} is damaged. Delete the old report, or choose another --out.") from error
    return {name: checksum for name, checksum in listed if _checksum((out / name).read_bytes()) == checksum}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__name__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        shown=_shown, counted=sections.counted, base64=lambda png: base64.b64encode(png).decode()
    )
    return environment.get_template("page.html")


def _shown(cell: sections.Cell) -> str:
    """Returns a cell's text on the page, with fewer digits than its CSV file has."""
    if cell is None:
        return "–"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}"
    if abs(cell) >= 10:
        return f"{cell:.1f}"
    return f"{cell:.2g}" if 1e-12 <= abs(cell) < 0.01 else f"{cell:z.3f}"
