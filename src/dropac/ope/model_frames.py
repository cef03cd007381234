"""A log's rows as the data frame that a scikit-learn model was fitted on: the same names, and the same spellings.

The table may have reached the model through another reader, which made `01234` a number, `None` a gap or `TRUE` a
truth value. An encoder that ignores unknown categories would then see none of its own, and not say so.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dropac.data.logs.log import Log
from dropac.inference.fields import GAP_WORDS, TRUTH_WORDS, Column, label_key, order_by_name
from dropac.ope.decisions import OfRows
from dropac.ope.rules import data_frame

_DEEPEST_NESTING = 12


def model_frames(log: Log, model: Any) -> OfRows:
    """Returns the function that gives rows as a data frame with the columns that the model was fitted on.

    A name is that of an observation column, or of one of its categories as `get_dummies` writes it.
    """
    names = [str(name) for name in model.feature_names_in_]
    columns = log.schema.observation_columns
    sources: list[tuple[str, int, int | None]] = [
        (f"{column.name}_{category}", place, index)
        for place, column in enumerate(columns)
        for index, category in enumerate(column.categories or ())
    ]
    sources += [(column.name, place, None) for place, column in enumerate(columns)]
    order = order_by_name([name for name, _, _ in sources], [Column(name) for name in names])
    wanted = {name: sources[i][1:] for name, i in zip(names, order, strict=True)}
    # The log's own numbers are float32, which could fall on the other side of a model's threshold.
    exact = log.columns(name for name, (place, _) in wanted.items() if columns[place].categories is None)
    labels = {name: _as_written(columns[place]) for name, (place, index) in wanted.items() if index is None}
    for name, known in _encoded_columns(model, names):
        if name in exact and exact[name].dtype.kind != "M":
            distinct, codes = np.unique(exact[name], return_inverse=True)
            exact[name] = _respelled(distinct, known)[codes]
        elif name in labels and name not in exact:
            labels[name] = _respelled(labels[name], known)

    def cells(rows: np.ndarray, name: str, place: int, index: int | None) -> np.ndarray:
        if name in exact:
            return exact[name][rows]
        values = log.values[rows, place].astype(int)
        return labels[name][values] if index is None else values == index

    return lambda rows: data_frame({name: cells(rows, name, *source) for name, source in wanted.items()})


def _as_written(column: Column) -> np.ndarray:
    """Returns a column's categories as a data frame would hold them: integers if all are, and NaN for an empty cell."""
    labels = [str(label) for label in column.categories or ()]
    if all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in labels if label):
        return np.array([int(label) if label else np.nan for label in labels])
    return np.array([label or np.nan for label in labels], object)


def _encoded_columns(part: Any, names: Sequence[str], depth: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each column that an encoder inside a model has categories for. One with no names has its pipeline's."""
    is_estimator = hasattr(part, "get_params") and not isinstance(part, type)
    if is_estimator:
        names = getattr(part, "feature_names_in_", names)
        if len(getattr(part, "categories_", ())) == len(names):
            yield from zip(names, part.categories_, strict=True)
    if (is_estimator or isinstance(part, list | tuple)) and depth < _DEEPEST_NESTING:
        for inner in getattr(part, "__dict__", {}).values() if is_estimator else part:
            yield from _encoded_columns(inner, names, depth + 1)


def _respelled(cells: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns distinct cells as the known categories spell them, or as they are if none is among those."""
    by_meaning = {_meaning(category): category for category in known.tolist()}
    by_text = {label_key(category): category for category in known.tolist()}
    if by_meaning.keys().isdisjoint(set(map(_meaning, cells.tolist())) - {""}):
        return cells
    if known.dtype.kind in "iuf" and cells.dtype.kind in "iuf":
        return cells

    def spelled(cell: object) -> object:
        meaning = _meaning(cell)
        if label_key(cell) in by_text:
            return by_text[label_key(cell)]
        if meaning == "":
            # An imputer before the encoder may be waiting for it.
            return np.nan
        return by_meaning.get(meaning, cell if known.dtype == object else meaning)

    found = list(map(spelled, cells.tolist()))
    return np.array(found, object if known.dtype == object or any(isinstance(x, str) for x in found) else None)


def _meaning(cell: object) -> str | float:
    """Returns what any reader takes a cell for: "" for a gap, a number, or else its text."""
    key = label_key(cell)
    if key in GAP_WORDS:
        return ""
    with suppress(ValueError):
        return float(TRUTH_WORDS.get(key, key))
    return key
