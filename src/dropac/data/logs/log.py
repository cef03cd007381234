"""A log in memory: flat arrays with one row a step, sorted by episode and step."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.errors import InputError
from dropac.inference.encoder import Encoder
from dropac.inference.fields import LogSchema, column_key, label_key, order_by_name, recoded


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """N steps in E episodes, without padding: episode e is the rows `starts[e]:starts[e + 1]`.

    Attributes:
        values: (N, columns). The observation's numbers, and for a column of categories each row's index among them.
            They are float32, unless some column needs float64 to keep its differences.
        actions: (N,) indices into `schema.action_labels`, or (N, A) numbers in the log's units.
        rewards: (N,).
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

    @cached_property
    def observations(self) -> NDArray[np.floating]:
        """(N, features), with each column of categories one-hot. It is built when first asked for."""
        return self._one_hot(self.values)

    @cached_property
    def next_observations(self) -> NDArray[np.floating]:
        return self._one_hot(self.next_values)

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

    def returns(self, gamma: float = 1.0) -> NDArray[np.float64]:
        """Returns each episode's discounted sum of rewards."""
        return np.add.reduceat(self.rewards * float(gamma) ** self.steps, self.starts[:-1])

    def select(self, episode_indices: ArrayLike) -> "Log":
        """Returns the episodes at these indices, in the order given, or those that a boolean mask marks."""
        indices = np.atleast_1d(episode_indices)
        chosen = np.arange(self.n_episodes)[indices if indices.size else slice(0)]
        lengths = self.lengths[chosen]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(starts[-1]) + np.repeat(self.starts[chosen] - starts[:-1], lengths)
        return replace(
            self,
            values=self.values[rows],
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            terminated=self.terminated[rows],
            truncated=self.truncated[rows],
            next_values=self.next_values[rows],
            has_next=self.has_next[rows],
            log_propensities=None if self.log_propensities is None else self.log_propensities[rows],
            starts=starts,
            episode_ids=self.episode_ids[chosen],
            unfinished=None if self.unfinished is None else self.unfinished[chosen],
            unused={name: column[rows] for name, column in self.unused.items()},
            source_rows=None if self.source_rows is None else self.source_rows[rows],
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
            schema=schema,
            notes=self.notes + unknown_categories(self.schema, schema),
        )

    def to_tree(self) -> dict[str, Any]:
        """Returns plain data for a checkpoint, in which episodes are numbered from 0."""
        tree = {each.name: getattr(self, each.name) for each in fields(self)}
        return tree | {"schema": self.schema.to_json(), "episode_ids": np.arange(self.n_episodes)}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Log":
        tree = tree | {"schema": LogSchema.from_json(tree["schema"])}
        return cls(**tree)

    def _one_hot(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        return Encoder.identity([column.n_categories for column in self.schema.observation_columns]).one_hot(values)


def unknown_categories(own: LogSchema, wanted: LogSchema) -> tuple[str, ...]:
    """Returns a note for each column with categories that the policy never saw."""
    known = {column_key(column.name): column.categories for column in wanted.observation_columns}
    notes = []
    for column in own.observation_columns:
        seen = set(map(label_key, known.get(column_key(column.name)) or ()))
        new = [category for category in column.categories or () if label_key(category) not in seen]
        if seen and new:
            notes.append(
                f"Categories of {column.name!r} that the policy never saw count as none of those it "
                f"knows: {len(new)}, such as {new[0]!r}."
            )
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
