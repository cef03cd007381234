"""How large a log may be. Each limit is checked before the memory for it is asked for."""

from dropac.errors import InputError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_NUMBERS = 2_000_000_000
MAX_TEXT_BYTES = 32 * 2**30
MAX_CATEGORIES = 1_000


def check_size(rows: int, columns: int = 1) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"The log has more than the limit of {MAX_ROWS:,} rows. Use some of its episodes.")
    if columns > MAX_COLUMNS:
        raise InputError(f"The log has more than the limit of {MAX_COLUMNS:,} columns. Leave some out.")
    if rows * columns > MAX_NUMBERS:
        raise InputError(
            f"The log's {rows:,} rows of {columns:,} values are more than the limit of {MAX_NUMBERS:,} "
            "numbers. Use some of its episodes, or fewer columns with --obs."
        )


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"The log is more than the limit of {MAX_TEXT_BYTES // 2**30} GiB of text. "
            "Use some of its episodes, or save it as Parquet."
        )


def category_limit(rows: int) -> int:
    """Each category costs a number in every row, so a long log may have fewer."""
    return min(max(100_000_000 // rows, 32), MAX_CATEGORIES)
