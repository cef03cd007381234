"""Puts a report's files in a folder, in place of an earlier report's and of nothing else.

A ledger there holds the digest of each file that a report wrote. A file that has changed since is the user's.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from dropac.errors import InputError
from dropac.inference.archive import write_atomically
from dropac.runs.folder import write_json

_LEDGER = ".dropac-report.json"


def require_folder(out: Path) -> None:
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and a report is a folder of files. Choose another --out.")


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    earlier = _own_files(out)
    for name in files:
        if name not in earlier and ((out / name).exists() or (out / name).is_symlink()):
            raise InputError(
                f"{out / name} was not written by a report, or has been edited since, so it is not overwritten. "
                "Move it, or choose another --out."
            )
    digests = {name: _digest(data) for name, data in files.items()}
    # Both reports' files are entered first, so that the next report can clear up if this one is cut off.
    write_json(out / _LEDGER, [*earlier.items(), *digests.items()])
    for name, data in files.items():
        write_atomically(out / name, partial(Path.write_bytes, data=data))
    for name in earlier.keys() - files.keys():
        (out / name).unlink()
    write_json(out / _LEDGER, list(digests.items()))


def _own_files(out: Path) -> dict[str, str]:
    ledger = out / _LEDGER
    if not ledger.exists():
        return {}
    try:
        entries = [(name, digest) for name, digest in json.loads(ledger.read_text())]
    except (ValueError, TypeError) as error:
        raise InputError(f"{ledger} is damaged. Delete the old report, or choose another --out.") from error
    # Only names that are in the folder count, so that no entry can lead out of it.
    present = [path.name for path in out.iterdir() if path.is_file() and not path.is_symlink()]
    return {
        name: digest for name, digest in entries if name in present and _digest((out / name).read_bytes()) == digest
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
