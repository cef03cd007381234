"""The apostrophe that spreadsheets put before text which would be taken for a number or a formula."""

import re

from dropac.data.logs.table import TRUTH_WORDS

_NUMBER_WORDS = {"nan", "inf", "infinity", *TRUTH_WORDS}
# Numbers with marks, signs or a unit of measure; dates and times; lists and objects that were saved as text.
_NUMBER_LIKE = re.compile(
    r"[\W_]*\d[\d\W_]*([eE][-+]?\d+)?|[-+]?\d*[.,]\d+\s*\w+|\d{4}-\d\d-\d\d[T ]\d.*|[\[{].*[\]}]", re.DOTALL
)


def looks_like_number(text: str) -> bool:
    return not text.startswith("'") and (text.lower() in _NUMBER_WORDS or bool(_NUMBER_LIKE.fullmatch(text)))


def escape(text: str) -> str:
    return f"'{text}" if _needs_escape(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_escape(text[1:]) else text


def _needs_escape(text: str) -> bool:
    # Apostrophes are looked through, so that text which only seems escaped survives too.
    bare = text.lstrip("' \t\r\n")
    return bare.startswith(("=", "+", "-", "@")) or looks_like_number(bare)
