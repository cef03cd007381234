"""A log in memory: flat arrays with one row a step, sorted by episode and step."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.data.logs.fingerprints import episode_fingerprints
from dropac.data.logs.matching import action_order, unknown_categories, values_in
from dropac.inference.encoder import Encoder
from dropac.inference.fields import LogSchema


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """N steps in E episodes, without padding: episode e is the rows `starts[e]:starts[e + 1]`."""

    values: NDArray[np.floating]
    """(N, columns): the observation's numbers, and for a column of categories each row's index among them.

    They are float32, unless some column needs float64 to keep its differences.
    """
    actions: NDArray[Any]
    """int64 (N,) indices into `schema.action_labels`, or float64 (N, A) in the log's units."""
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    """An episode's last row has exactly one of `terminated` and `truncated`; no other row has either."""
    next_values: NDArray[np.floating]
    has_next: NDArray[np.bool_]
    """False on a last row for which the log gave no next observation; the row's own is used instead."""
    log_propensities: NDArray[np.float64] | None
    starts: NDArray[np.int64]
    episode_ids: NDArray[Any]
    """(E,) integers, or strings in an object array."""
    schema: LogSchema
    action_bounds: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
    """(low, high), each (A,), where the source states them."""
    notes: tuple[str, ...] = ()
    """Sentences for the user about how the source was read."""
    doubts: tuple[str, ...] = ()
    """Those of the notes that can make an estimate wrong."""
    unfinished: NDArray[np.bool_] | None = None
    """(E,): the episodes that the export cut short. Their last rows count as truncated. None if there are none."""
    unused: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Some columns that have no role, each (N,): numbers, or integer indices of categories."""
    source_rows: NDArray[np.int64] | None = None
    """(N,): each row's place in the source. None if that is not known."""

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

    def fingerprints(self) -> NDArray[np.uint64]:
        """A stable hash of each episode's observations, actions and rewards.

        Episodes with equal contents share one. To compare with the episodes that a policy was trained
        on, call `matched_to` first: an extra observation column changes the hash.
        """
        return episode_fingerprints(self)

    def matched_to(self, schema: LogSchema) -> "Log":
        """Returns this log with its columns, categories and actions in the order of a policy's schema."""
        if schema == self.schema:
            return self
        order = action_order(self.schema, schema, self.actions)
        bounds = self.action_bounds
        return replace(
            self,
            values=values_in(self.schema, schema, self.values),
            next_values=values_in(self.schema, schema, self.next_values),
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
