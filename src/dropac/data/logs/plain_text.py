"""Copies a text file, compressed or not, to the one plain form that the parsers then meet."""

import bz2
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dropac.data.logs.limits import check_size, check_text_size
from dropac.data.logs.sql import Connection
from dropac.data.logs.zstd import zstd_lines
from dropac.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = (*_OPENERS, ".zst")
_BLOCK = 2**22
_EMPTY_ROW = re.compile(r'\n(?:[ \t,;|]|"")++(?=\n)')


@contextmanager
def plain_text(connection: Connection, path: Path) -> Iterator[Path]:
    """UTF-8 without a byte-order mark, with LF line ends. Empty rows stay, as bare line ends."""
    check_text_size(path.stat().st_size)
    with tempfile.TemporaryDirectory(prefix="dropac-") as folder:
        copy = Path(folder, "log.txt")
        try:
            with copy.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(_checked(_blocks(connection, path)))
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
        except (EOFError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from error
        yield copy


def _checked(blocks: Iterator[str]) -> Iterator[str]:
    lines = size = 0
    for block in blocks:
        lines += block.count("\n")
        size += len(block)
        check_size(lines - 1)
        check_text_size(size)
        yield _EMPTY_ROW.sub("\n", f"\n{block}")[1:]


def _blocks(connection: Connection, path: Path) -> Iterator[str]:
    """Runs of whole lines."""
    if path.suffix.lower() == ".zst":
        yield from zstd_lines(connection, path)
        return
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        while block := file.read(_BLOCK):
            block += file.readline(_BLOCK)
            yield block if block.endswith("\n") or len(block) >= 2 * _BLOCK else f"{block}\n"
