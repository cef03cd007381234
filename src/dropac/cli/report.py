"""`dropac report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from dropac.cli.options import Switch
from dropac.cli.output import print_result


@dataclass(frozen=True)
class Report:
    """Compare runs on one HTML page, with its figures as PNG and PDF and its tables as CSV."""

    folders: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """Folders that hold, at any depth, dropac's runs or Stable-Baselines3's monitor files."""
    out: Path = Path("report")
    """The folder to write. An earlier report in it is replaced, and other files are left alone."""
    title: str | None = None
    """The page's heading. Unless set, the folders' names."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.studies.report import make_report

        title = self.title or ", ".join(dict.fromkeys(folder.resolve().name for folder in self.folders))
        report = make_report(self.folders, self.out, title)
        result = {
            "page": str(report.page),
            "files": [str(file) for file in report.files],
            "runs": len(report.results.runs),
            "score": report.results.score_kind,
            "unscored": [{"run": str(path), "reason": reason} for path, reason in report.results.unscored],
            "cautions": report.cautions,
        }
        print_result(result, [report.overview, *report.cautions, f"Report: {report.page}"], self.json)
