"""Zstandard files. Python has no reader before 3.14, so DuckDB unpacks them, as a table of whole lines."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dropac.data.logs.sql import Connection, literal_path

_FRAME = 0xFD2FB528
_SKIPPABLE_FRAMES = range(0x184D2A50, 0x184D2A60)
_RUN_BLOCK = 1


def zstd_lines(connection: Connection, path: Path) -> Iterator[str]:
    """Runs of whole lines."""
    _check_whole(path)
    lines = connection.execute(
        """SELECT coalesce(line, '') FROM read_csv(
            ?, columns = {line: 'VARCHAR'}, header = false, auto_detect = false, delim = e'\\x01',
            quote = '', escape = '', comment = '', compression = 'zstd', hive_partitioning = false
        )""",
        [literal_path(path)],
    )
    while rows := lines.fetchmany(10_000):
        yield "".join(f"{line}\n" for (line,) in rows)


def _check_whole(path: Path) -> None:
    """DuckDB reads a file that was cut short without complaint, so this follows its frames to the end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while file.tell() != size:
            magic = _integer(file, 4)
            if magic == _FRAME:
                _skip_frame(file)
            elif magic in _SKIPPABLE_FRAMES:
                file.seek(_integer(file, 4), os.SEEK_CUR)
            else:
                raise EOFError("it holds something other than Zstandard frames")


def _skip_frame(file: BinaryIO) -> None:
    descriptor = _integer(file, 1)
    single_segment, has_checksum = descriptor >> 5 & 1, descriptor >> 2 & 1
    window, dictionary = 1 - single_segment, (0, 1, 2, 4)[descriptor & 3]
    file.seek(window + dictionary + (single_segment, 2, 4, 8)[descriptor >> 6], os.SEEK_CUR)
    is_last = 0
    while not is_last:
        block = _integer(file, 3)
        is_last, kind, length = block & 1, block >> 1 & 3, block >> 3
        file.seek(1 if kind == _RUN_BLOCK else length, os.SEEK_CUR)
    file.seek(4 * has_checksum, os.SEEK_CUR)


def _integer(file: BinaryIO, size: int) -> int:
    data = file.read(size)
    if len(data) < size:
        raise EOFError("it ends inside a frame")
    return int.from_bytes(data, "little")
