"""A log in memory: flat arrays with one row a step, sorted by episode and step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.errors import InputError, did_you_mean
from dropac.inference.encoder import Encoder
from dropac.inference.fields import (
    UNKNOWN_CATEGORY,
    Column,
    LogSchema,
    column_key,
    column_name,
    label_key,
    order_by_name,
    recoded,
)

_BY_ROW = (
    *("values", "actions", "rewards", "terminated", "truncated", "has_next", "log_propensities"),
    *("source_rows", "clusters", "available", "costs", "times"),
)


class Source(NamedTuple):
    """The table from which a log was read. It is read again when columns are asked for by name."""

    headings: Mapping[str, str]
    """The user's spelling of each column's name, by its standard spelling."""
    read: Callable[[Sequence[str]], list[NDArray[Any]]]
    """Returns columns in the table's order of rows."""
    is_polars: bool = False
    row_labels: Any = None
    """For a pandas frame, its index."""


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """N steps in E episodes, without padding: episode e is the rows `starts[e]:starts[e + 1]`.

    Attributes:
        values: (N, columns). The observation's numbers, and for a column of categories each row's index among them.
            A missing number is NaN. They are float32, unless some column needs float64 to keep its differences.
        actions: (N,) indices into `schema.action_labels`, or (N, A) numbers in the log's units.
        rewards: (N,), less any costs.
        terminated, truncated: (N,). An episode's last row has exactly one of them, and no other row has either.
        next_values: Like `values`.
        has_next: (N,). False on a last row for which the log gave no next observation; the row's own is used instead.
        log_propensities: (N,), or None if the log has none.
        starts: (E + 1,).
        episode_ids: (E,) integers, or strings in an object array.
        schema: The names of the columns, their categories, and the labels of discrete actions.
        action_bounds: (low, high), each (A,), where the source states them.
        notes: Sentences about how the source was read.
        doubts: Those of the notes that can make an estimate wrong.
        unfinished: (E,), or None if there are none. The episodes that the export cut short. They count as truncated.
        unused: Some columns that have no role, each (N,): numbers, or integer indices of categories.
        source_rows: (N,). Each row's place in the source, or None if that is not known.
        clusters: (N,) or None. The index of each row's cluster, whose rows are held out and resampled together.
        available: (N, actions) or None. Which discrete actions were open in each row.
        costs: (N,) or None. What has been subtracted from the rewards.
        times: (N,) or None. In a recording, each row's time: seconds since 1970, or else the column's own numbers.
        source: Where `columns` finds the table's columns, or None for a log that a checkpoint held.
    """

    values: NDArray[np.floating]
    actions: NDArray[Any]
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    next_values: NDArray[np.floating]
    has_next: NDArray[np.bool_]
    log_propensities: NDArray[np.float64] | None
    starts: NDArray[np.int64]
    episode_ids: NDArray[Any]
    schema: LogSchema
    action_bounds: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    unfinished: NDArray[np.bool_] | None = None
    unused: dict[str, NDArray[Any]] = field(default_factory=dict)
    source_rows: NDArray[np.int64] | None = None
    clusters: NDArray[np.int64] | None = None
    available: NDArray[np.bool_] | None = None
    costs: NDArray[np.float64] | None = None
    source: Source | None = None
    times: NDArray[np.float64] | None = None

    @cached_property
    def observations(self) -> NDArray[np.floating]:
        """(N, features), with each column of categories one-hot. It is built when first asked for."""
        return self.one_hot(self.values)

    @cached_property
    def next_observations(self) -> NDArray[np.floating]:
        return self.one_hot(self.next_values)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        kind = "discrete" if self.discrete else "continuous"
        sizes = f"{len(self):,} steps, {self.n_episodes:,} episodes, {self.schema.n_features} features"
        return f"Log({sizes}, {kind} actions)"

    @property
    def discrete(self) -> bool:
        return self.schema.discrete

    @property
    def n_episodes(self) -> int:
        return len(self.starts) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    @property
    def steps(self) -> NDArray[np.int64]:
        """Each row's place in its episode, from 0."""
        return np.arange(len(self)) - np.repeat(self.starts[:-1], self.lengths)

    @property
    def episode_clusters(self) -> NDArray[np.int64]:
        """Each episode's cluster, numbered from 0. With no clusters, each episode is one."""
        if self.clusters is None:
            return np.arange(self.n_episodes)
        return np.unique(self.clusters[self.starts[:-1]], return_inverse=True)[1]

    @property
    def column_names(self) -> list[str]:
        """The names of all the table's columns, used or not, as the user spelled them."""
        return list((self.source or self._observed_columns()).headings.values())

    def columns(self, names: Iterable[str] | None = None) -> dict[str, NDArray[Any]]:
        """Returns columns of the table, in the log's order of rows. Each call reads the table again.

        A column holds integers, floats, truth values, dates or text. A gap is NaN, or NaT among dates.

        Args:
            names: The columns, in any letter case, with or without `obs_` in front. By default, all of them.
        """
        source = self.source or self._observed_columns()
        known = {column_key(name): name for name in source.headings} | {name: name for name in source.headings}
        wanted = {}
        for name in self.column_names if names is None else names:
            if (found := known.get(column_name(name)) or known.get(column_key(name))) is None:
                raise InputError(f"The log has no column {name!r}.{did_you_mean(name, self.column_names)}")
            wanted[name] = found
        rows = slice(None) if self.source is None else self.source_rows
        return {name: cells[rows] for name, cells in zip(wanted, source.read(list(wanted.values())), strict=True)}

    def returns(self, gamma: float = 1.0) -> NDArray[np.float64]:
        """Returns each episode's discounted sum of rewards."""
        return np.add.reduceat(self.rewards * float(gamma) ** self.steps, self.starts[:-1])

    def written_amounts(self) -> dict[str, NDArray[np.float64]]:
        """Returns the "reward" and any "cost" of each row as the table held them, before anything was subtracted."""
        if self.costs is None:
            return {"reward": self.rewards}
        labels = Column("action", tuple(map(str, self.schema.action_labels or ())))
        costs = self.costs.copy()
        for label, cost in self.schema.reading.get("action_cost", {}).items():
            costs[self.actions == labels.index_of(label)] -= cost
        return {"reward": (self.rewards + self.costs).round(9), "cost": costs.round(9)}

    def select(self, episode_indices: ArrayLike) -> "Log":
        """Returns the episodes at these indices, in the order given, or those that a boolean mask marks."""
        indices = np.atleast_1d(episode_indices)
        chosen = np.arange(self.n_episodes)[indices if indices.size else slice(0)]
        lengths = self.lengths[chosen]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(starts[-1]) + np.repeat(self.starts[chosen] - starts[:-1], lengths)
        by_row = {name: getattr(self, name)[rows] for name in _BY_ROW if getattr(self, name) is not None}
        return replace(
            self,
            **by_row,
            next_values=by_row["values"] if self.next_values is self.values else self.next_values[rows],
            starts=starts,
            episode_ids=self.episode_ids[chosen],
            unfinished=None if self.unfinished is None else self.unfinished[chosen],
            unused={name: column[rows] for name, column in self.unused.items()},
        )

    def matched_to(self, schema: LogSchema) -> "Log":
        """Returns this log with its columns, categories and actions in the order of a policy's schema."""
        if schema == self.schema:
            return self
        order = action_order(self.schema, schema, self.actions)
        own = self.schema.observation_columns
        places = order_by_name([column.name for column in own], schema.observation_columns)
        bounds = self.action_bounds
        return replace(
            self,
            values=recoded(self.values, own, schema.observation_columns, places),
            next_values=recoded(self.next_values, own, schema.observation_columns, places),
            actions=order[self.actions] if self.discrete else self.actions[:, order],
            action_bounds=None if bounds is None else (bounds[0][order], bounds[1][order]),
            available=self.available_among(schema.action_labels or ()),
            schema=replace(schema, reading=self.schema.reading),
            notes=self.notes + unknown_categories(self.schema, schema),
        )

    def with_categories_of(self, schema: LogSchema) -> "Log":
        """Returns this log with a policy's categories in their places, and after them any that are new to it."""
        known = {column.key: column for column in schema.observation_columns}
        own = self.schema.observation_columns
        columns = tuple(_extended(known.get(column.key, column), column) for column in own)
        values = recoded(self.values, own, columns, range(len(own)))
        is_same = self.next_values is self.values
        next_values = values if is_same else recoded(self.next_values, own, columns, range(len(own)))
        return replace(
            self, values=values, next_values=next_values, schema=replace(self.schema, observation_columns=columns)
        )

    def available_among(self, labels: Sequence[int | str]) -> NDArray[np.bool_] | None:
        """Returns `available` with a column for each of a policy's actions. One that the log lacks is open."""
        if self.available is None:
            return None
        places = {label_key(label): place for place, label in enumerate(self.schema.action_labels or ())}
        padded = np.pad(self.available, ((0, 0), (0, 1)), constant_values=True)
        return padded[:, [places.get(label_key(label), -1) for label in labels]]

    def to_tree(self) -> dict[str, Any]:
        """Returns plain data for a checkpoint, in which episodes are numbered from 0."""
        tree = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "source"}
        return tree | {"schema": self.schema.to_json(), "episode_ids": np.arange(self.n_episodes)}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Log":
        tree = tree | {"schema": LogSchema.from_json(tree["schema"])}
        return cls(**tree)

    def one_hot(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        """Returns some rows of `values` as rows of `observations`."""
        return Encoder.identity([column.n_one_hot for column in self.schema.observation_columns]).one_hot(values)

    def _observed_columns(self) -> Source:
        """Returns the observations as a source, for a log that has no other."""
        cells = self.schema.cells(self.values)
        return Source({name: name for name in cells}, lambda names: [cells[name] for name in names])


def _extended(known: Column, own: Column) -> Column:
    """Returns a one-hot column with the known categories first. Those that it has keep its own spelling."""
    if not (known.n_one_hot and own.n_one_hot):
        return own
    spellings = {known.index_of(label): str(label) for label in own.categories or ()}
    first = [spellings.get(index, str(label)) for index, label in enumerate(known.categories or ())]
    return replace(own, categories=tuple(dict.fromkeys([*first, *map(str, own.categories or ())])))


def unknown_categories(own: LogSchema, wanted: LogSchema) -> tuple[str, ...]:
    """Returns a note for each column with categories, or gaps, that the policy never saw."""
    known = {column.key: column for column in wanted.observation_columns}
    notes = []
    for column in own.observation_columns:
        seen = known.get(column.key, column)
        new = [label for label in column.categories or () if seen.index_of(label) == UNKNOWN_CATEGORY]
        if seen.categories and new:
            notes.append(
                f"Categories of {column.name!r} that the policy never saw count as none of those it "
                f"knows: {len(new)}, such as {new[0]!r}."
            )
        if column.has_gaps and seen.fills_unseen_gaps:
            notes.append(seen.unseen_gap_note())
    return tuple(notes)


def action_order(own: LogSchema, wanted: LogSchema, actions: NDArray[Any]) -> NDArray[np.int64]:
    """Returns the policy's index of each of the log's labels, or the log's index of each of the policy's columns."""
    if own.discrete != wanted.discrete:
        kind = "discrete" if wanted.discrete else "continuous"
        raise InputError(
            f"The policy's actions are {kind}, but the log's are not. If they are the same actions, "
            f"read the log with --actions {kind}."
        )
    if own.action_labels is None or wanted.action_labels is None:
        return _column_order(own.action_columns, wanted.action_columns)
    known = {label_key(label): index for index, label in enumerate(wanted.action_labels)}
    order = np.array([known.get(label_key(label), -1) for label in own.action_labels])
    unknown = actions[order[actions] < 0]
    if unknown.size:
        raise InputError(
            f"The log has the action {own.action_labels[unknown[0]]!r}, which the policy does not know. "
            "Train on a log that has this action, or leave out the episodes that take it."
        )
    return order


def _column_order(own: tuple[str, ...], wanted: tuple[str, ...]) -> NDArray[np.int64]:
    if len(own) == len(wanted) == 1:
        return np.array([0])
    if set(own) != set(wanted):
        raise InputError(
            f"The policy's action columns are {', '.join(wanted)}, but the log's are {', '.join(own)}. "
            "Use a log of the same task, or name its actions with --column action=NAME."
        )
    return np.array([own.index(name) for name in wanted])
