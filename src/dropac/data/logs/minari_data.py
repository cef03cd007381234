"""Minari datasets on this computer. Minari reads the episodes, and is never asked for an environment."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from dropac.data.logs.arrays import mapping_table
from dropac.data.logs.table import Declared, Table, check_size, nested_name
from dropac.errors import InputError, import_extra, missing_extra

_PURPOSE = "Reading a Minari dataset"


@runtime_checkable
class MinariDataset(Protocol):
    """A `minari.MinariDataset`, described here because Minari is optional."""

    def iterate_episodes(self) -> Iterator[Any]: ...


def find_minari_folder(source: Path) -> Path | None:
    """Returns the folder with the metadata, given that folder, its dataset's folder or the dataset's id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folders = (source / "data", source, root / source / "data")
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def folder_table(folder: Path) -> Table:
    storages = import_extra("minari.dataset.minari_storage", "minari", _PURPOSE).MinariStorage
    with _explain_errors(folder):
        metadata = storages.read_raw_metadata(folder)
        # Without them Minari would import and build the environment that the file names.
        if not all(isinstance(metadata.get(key), str) for key in ("observation_space", "action_space")):
            raise InputError(f"{folder} does not state its spaces. Save it again with a current Minari.")
        check_size(max(metadata["total_steps"], metadata["total_episodes"]))
        return _table(storages.read(folder), range(metadata["total_episodes"]))


def dataset_table(dataset: Any) -> Table:
    check_size(dataset.total_steps)
    with _explain_errors(dataset.storage.data_path):
        return _table(dataset.storage, dataset.episode_indices)


@contextmanager
def _explain_errors(folder: Path) -> Iterator[None]:
    """Minari reports a damaged dataset with whichever error it first runs into."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise missing_extra(_PURPOSE, "minari") from error
    except (AssertionError, AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"Minari cannot read {folder} ({error!r}). Copy or save it again.") from error


def _table(storage: Any, indices: Iterable[int]) -> Table:
    episodes = []
    rows = 0
    for episode in storage.get_episodes(indices):
        episodes.append(dict(_arrays(episode)))
        rows += len(episode["rewards"])
        check_size(rows, sum(array[:1].size for array in episodes[-1].values()))
    if not episodes:
        raise InputError("The Minari dataset has no episodes. Give one that has some.")
    shared = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in shared}
    categories = dict(_categories("obs", storage.observation_space))
    return mapping_table(arrays, replace(_declared_actions(storage.action_space), categories=categories))


def _arrays(episode: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Observations and infos begin with the reset, so they have one more row than there are steps."""
    steps = len(episode["rewards"])
    yield "episode", np.full(steps, episode["id"])
    for name in ("actions", "rewards", "terminations", "truncations"):
        yield from ((path, np.asarray(values)) for path, values in _leaves(name, episode[name]))
    for name, values in _leaves("obs", episode["observations"]):
        yield name, np.asarray(values)[:-1]
        yield f"next_{name}", np.asarray(values)[1:]
    for name, values in _leaves("infos", episode.get("infos") or {}):
        if np.ndim(values) == 1 and len(values) in (steps, steps + 1):
            yield name, np.asarray(values)[len(values) - steps :]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the parts of a Dict or Tuple space, or of one of its values, each named by its path."""
    value = getattr(value, "spaces", value)
    if not isinstance(value, dict | tuple):
        yield name, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(nested_name(name, key), inner)


def _categories(name: str, observation_space: Any) -> Iterator[tuple[str, list[str]]]:
    """Yields each column of a Discrete or MultiDiscrete space, with all of its values."""
    for path, space in _leaves(name, observation_space):
        if type(space).__name__ == "Discrete":
            yield path, list(map(str, _integers(space.start, space.n)))
        elif type(space).__name__ == "MultiDiscrete":
            for index, (start, count) in enumerate(zip(space.start.flat, space.nvec.flat, strict=True)):
                yield f"{path}_{index}", list(map(str, _integers(start, count)))


def _declared_actions(space: Any) -> Declared:
    """Returns what the rows cannot show: the bounds, or the actions that were never taken."""
    if type(space).__name__ == "Discrete":
        return Declared(action_kind="discrete", action_labels=tuple(_integers(space.start, space.n)))
    if type(space).__name__ == "Box":
        bounds = (space.low.ravel().tolist(), space.high.ravel().tolist()) if space.is_bounded() else None
        return Declared(action_kind="continuous", action_bounds=bounds)
    return Declared()


def _integers(start: int, count: int) -> range:
    check_size(int(count))
    return range(int(start), int(start + count))
