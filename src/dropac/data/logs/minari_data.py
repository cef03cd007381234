"""Minari datasets on this computer. Minari reads the episodes, and is never asked for an environment."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.arrays import ArrayTable
from dropac.data.logs.assemble import assemble
from dropac.data.logs.limits import check_size
from dropac.data.logs.log import Log
from dropac.data.logs.options import ReadOptions
from dropac.errors import InputError, import_extra, missing_extra

_PURPOSE = "Reading a Minari dataset"


def find_minari_folder(source: Path) -> Path | None:
    """The folder with the metadata, given that folder, its dataset's folder or the dataset's id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folders = (source / "data", source, root / source / "data")
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def read_minari_folder(folder: Path, options: ReadOptions) -> Log:
    storages = import_extra("minari.dataset.minari_storage", "minari", _PURPOSE).MinariStorage
    with _explained(folder):
        metadata = storages.read_raw_metadata(folder)
        # Without them Minari would import and build the environment that the file names.
        if not all(isinstance(metadata.get(key), str) for key in ("observation_space", "action_space")):
            raise InputError(f"{folder} does not state its spaces. Save it again with a current Minari.")
        check_size(max(metadata["total_steps"], metadata["total_episodes"]))
        return _read(storages.read(folder), range(metadata["total_episodes"]), options)


def read_minari_dataset(dataset: Any, options: ReadOptions) -> Log:
    check_size(dataset.total_steps)
    with _explained(dataset.storage.data_path):
        return _read(dataset.storage, dataset.episode_indices, options)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Minari reports a damaged dataset with whichever error it first runs into."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise missing_extra(_PURPOSE, "minari") from error
    except (AssertionError, AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"Minari cannot read {folder} ({error!r}). Copy or save it again.") from error


def _read(storage: Any, indices: Iterable[int], options: ReadOptions) -> Log:
    episodes, rows = [], 0
    for episode in storage.get_episodes(indices):
        episodes.append(dict(_columns(episode)))
        rows += len(episode["rewards"])
        check_size(rows, sum(column[:1].size for column in episodes[-1].values()))
    if not episodes:
        raise InputError("The Minari dataset has no episodes. Give one that has some.")
    shared = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    table = ArrayTable({name: np.concatenate([episode[name] for episode in episodes]) for name in shared})
    space = storage.action_space
    kind = {"Box": "continuous", "Discrete": "discrete"}.get(type(space).__name__)
    log = assemble(table, replace(options, actions=options.actions or kind))
    return log if "action" in options.columns else _with_action_space(log, space, kind)


def _columns(episode: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Observations and infos begin with the reset, so they have one more row than there are steps."""
    steps = len(episode["rewards"])
    yield "episode", np.full(steps, episode["id"])
    for name in ("actions", "rewards", "terminations", "truncations"):
        yield from _flat(name, episode[name])
    for name, values in _flat("obs", episode["observations"]):
        yield name, values[:-1]
        yield f"next_{name}", values[1:]
    for name, values in _flat("infos", episode.get("infos") or {}):
        if values.ndim == 1 and len(values) in (steps, steps + 1):
            yield name, values[len(values) - steps :]


def _flat(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if not isinstance(value, dict | tuple):
        yield name, np.asarray(value)
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flat(f"{name}_{key}", inner)


def _with_action_space(log: Log, space: Any, kind: str | None) -> Log:
    """Adds what the rows cannot show: the bounds, or the actions that were never taken."""
    if kind == "discrete" and log.discrete:
        check_size(int(space.n))
        labels = tuple(range(int(space.start), int(space.start + space.n)))
        notes = tuple(note for note in log.notes if not note.startswith("The actions"))
        return replace(log, notes=notes).matched_to(replace(log.schema, action_labels=labels))
    if kind == "continuous" and not log.discrete and space.is_bounded():
        return replace(log, action_bounds=(space.low.astype(float).ravel(), space.high.astype(float).ravel()))
    return log
