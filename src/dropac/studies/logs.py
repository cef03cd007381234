"""The logs that a study learns from, and the file that tells a combination's folder which one it has."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dropac.data.logs.fingerprints import episode_fingerprints
from dropac.data.logs.log import Log
from dropac.data.logs.options import keywords_of_flags
from dropac.data.logs.read import read_log
from dropac.errors import InputError
from dropac.runs.folder import write_json

_RECORD = "log.json"


class StudyLog(NamedTuple):
    log: Log
    name: str
    """Its paths, as the study gives them."""
    checksum: int

    @classmethod
    def read(cls, paths: list[str], flags: Mapping[str, Any], late_rewards: bool) -> "StudyLog":
        log = read_log(paths, late_rewards=late_rewards, **keywords_of_flags(flags))
        checksum = zlib.crc32(episode_fingerprints(log).tobytes())
        # Fingerprints leave these out, but learning depends on them.
        for values in (log.terminated, log.has_next, log.log_propensities, log.clusters, log.available):
            checksum = checksum if values is None else zlib.crc32(values.astype("f4").tobytes(), checksum)
        return cls(log, " + ".join(paths), checksum)

    def record_in(self, folder: Path) -> None:
        write_json(folder / _RECORD, {"name": self.name, "checksum": self.checksum})

    def require_same_as_in(self, folder: Path) -> None:
        if _record(folder).get("checksum") != self.checksum:
            raise InputError(
                f"The runs in {folder} did not learn from {self.name} as it is read now. A run is never overwritten. "
                "Choose another --out, or give the files and reading options that they were started with."
            )


def recorded_name(folder: Path) -> str | None:
    """Returns the name of the log from which the seeds in a folder learned, if a study started them."""
    return _record(folder).get("name")


def _record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
