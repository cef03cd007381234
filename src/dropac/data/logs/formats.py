"""Which format a file's name says that it has."""

from pathlib import Path

from dropac.data.logs.plain_text import COMPRESSED

_TEXT = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_BINARY = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5"}


def file_format(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in COMPRESSED:
        return _TEXT.get(path.with_suffix("").suffix.lower())
    return (_TEXT | _BINARY).get(suffix)
