"""The features that a one-step policy reads: every number, and the categories that are common enough to learn from."""

from typing import NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.rows import policy_values
from dropac.inference.encoder import Encoder
from dropac.inference.observations import ObservationLayout
from dropac.ope.episodes import chunks

_MOST_MEASURED_ROWS = 200_000
_MOST_CELLS = 100_000_000
_SWITCHES = (60, 400)
"""The range of the limit on categories and flags of gaps. Within it, the limit keeps to `_MOST_CELLS`."""
_FEWEST_ROWS = 20
"""A category with fewer rows is not read, unless the log is so small that these would be a twentieth of it."""


class Features(NamedTuple):
    encoder: Encoder
    kept: np.ndarray
    """The indices of the encoder's features that are read."""
    table: np.ndarray
    """[rows, kept]"""

    @classmethod
    def of(cls, log: Log, layout: ObservationLayout) -> "Features":
        values = policy_values(log, layout)
        moments = Encoder.identity(layout.categories).moments(values[:: 1 + len(log) // _MOST_MEASURED_ROWS])
        encoder = Encoder.standardising(moments.mean, moments.spread(), layout.categories)
        kept = _useful(layout, moments.mean, len(log))
        # Expanding only the kept categories saves most of the time. With no categories, there is nothing to expand.
        expands = encoder.column is not None
        narrow = Encoder(*(None if each is None else each[kept] for each in encoder))
        table = np.empty((len(log), len(kept)), np.float32)
        for rows in chunks(np.arange(len(log)), len(kept)):
            table[rows] = narrow(values[rows] if expands else values[rows][:, kept])
        return cls(encoder, kept, table)


def _useful(layout: ObservationLayout, means: np.ndarray, rows: int) -> np.ndarray:
    """Returns the indices of the numbers, and of the commonest categories and gaps."""
    holds_number = np.equal(layout.categories, 0) & (np.arange(len(layout.categories)) < len(layout.columns))
    is_number = np.repeat(holds_number, np.maximum(layout.categories, 1))
    counts = np.where(is_number, np.inf, means * rows)
    most = is_number.sum() + np.clip(_MOST_CELLS // rows - is_number.sum(), *_SWITCHES)
    count = np.clip((counts >= min(_FEWEST_ROWS, rows / 20)).sum(), 1, most)
    return np.sort(np.argsort(-counts, kind="stable")[:count])
