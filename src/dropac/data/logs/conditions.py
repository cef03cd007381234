"""Reads the conditions of a table's decisions: their costs, open actions, clusters and stated chances."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from dropac.data.logs.actions import Actions
from dropac.data.logs.cells import NEEDS_VALUE, Indices, Mask, Numbers
from dropac.data.logs.episodes import Episodes, id_codes
from dropac.data.logs.options import ReadOptions, listed
from dropac.data.logs.roles import Roles
from dropac.data.logs.table import Notes, Table, check_size
from dropac.errors import InputError, did_you_mean
from dropac.inference.fields import UNKNOWN_CATEGORY, Column, column_name

_ROUNDING_OF_A_CHANCE = 0.03
"""A stated chance may be off by this share of itself, as 0.33 is."""
_TOLERATED_STANDARD_ERRORS = 5


def read_rewards(table: Table, roles: Roles, options: ReadOptions) -> Numbers:
    """Returns the rewards before any costs, which are 0 in a log that has only a cost."""
    if "reward" not in roles.single:
        table.notes.add(f"The log has no reward, so the cost {roles.outcome!r} is minimised.")
        return np.zeros(table.length(roles.outcome))
    return _amounts(table, roles.single["reward"], options)


def less_costs(
    rewards: Numbers, table: Table, roles: Roles, actions: Actions, options: ReadOptions
) -> tuple[Numbers, Numbers | None]:
    """Returns the rewards less their costs, and all that has been subtracted from them, if anything."""
    costs = [_amounts(table, roles.single["cost"], options)] if "cost" in roles.single else []
    if options.action_cost:
        costs.append(_action_costs(actions, options)[actions.values])
    if costs:
        rewards = rewards - np.sum(costs, axis=0)
    if "subtracted_cost" in roles.single:
        costs.append(table[roles.single["subtracted_cost"]].finite_numbers())
    return rewards, np.sum(costs, axis=0) if costs else None


def read_clusters(table: Table, roles: Roles, episodes: Episodes) -> Indices | None:
    """Returns the index of each row's cluster, in the table's order of rows."""
    if "cluster" not in roles.single:
        return None
    cells = table[roles.single["cluster"]]
    _, clusters = id_codes(cells)
    changes = np.setdiff1d(np.flatnonzero(np.diff(clusters[episodes.order])), episodes.last_rows, assume_unique=True)
    if changes.size:
        remedy = "Its episode began in another cluster. Give --cluster a column that is the same throughout an episode."
        raise cells.error(int(episodes.order[changes[0] + 1]), remedy)
    return clusters


def read_available(table: Table, roles: Roles, actions: Actions) -> Mask | None:
    """Returns which actions were open in each row. An action with no column of its own is always open."""
    if not roles.available:
        return None
    labels = _labels(actions, "--available")
    check_size(len(actions.values), len(labels))
    available = np.ones((len(actions.values), len(labels)), bool)
    for index, name in _columns_of_actions(labels, roles.available, table.notes).items():
        available[:, index] = table[name].flags()
        remedy = f"Yet the row took the action {labels[index]!r}. Correct the cell, or leave out its episode."
        table[name].refuse(~available[:, index] & (actions.values == index), remedy)
    return available


def stated_log_propensities(
    stated: float | Literal["uniform"], actions: Actions, available: Mask | None, clusters: Indices | None, notes: Notes
) -> Numbers:
    """Returns the log propensities of a trial, and doubts them if the actions' counts tell otherwise."""
    rows = len(actions.values)
    if actions.labels is None:
        return np.full(rows, _uniform_log_density(actions) if stated == "uniform" else np.log(stated))
    n_open = np.full(rows, len(actions.labels)) if available is None else available.sum(1)
    chances = 1 / n_open if stated == "uniform" else np.full(rows, stated)
    if stated != "uniform" and (stated > 1 or stated * n_open.max() > 1 + _ROUNDING_OF_A_CHANCE):
        raise InputError(
            f"--propensity {stated:g} cannot be the chance of each of {n_open.max()} actions. Give --propensity "
            "uniform, or put unequal chances in a column, and name it with --column action_prob=NAME."
        )
    expected = (
        np.full(len(actions.labels), chances.sum()) if available is None else np.einsum("r,ra", chances, available)
    )
    _check_counts(actions, expected, clusters, notes)
    return np.log(chances)


def _amounts(table: Table, name: str, options: ReadOptions) -> Numbers:
    cells = table[name]
    amounts = cells.amounts
    if amounts is cells.numbers:
        amounts = cells.finite_numbers(may_be_empty=True)
    if options.late_rewards:
        return np.nan_to_num(amounts)
    cells.refuse(np.isnan(amounts), f"{NEEDS_VALUE} If it means that nothing was paid yet, give --late-rewards.")
    return amounts


def _labels(actions: Actions, flag: str) -> tuple[int | str, ...]:
    if actions.labels is None:
        raise InputError(f"{flag} is for discrete actions, and the log's are continuous. Give --actions discrete.")
    return actions.labels


def _action_costs(actions: Actions, options: ReadOptions) -> Numbers:
    labels = tuple(map(str, _labels(actions, "--action-cost")))
    known = Column("action", labels)
    costs = np.zeros(len(labels))
    for label, cost in options.action_cost.items():
        if (index := known.index_of(label)) == UNKNOWN_CATEGORY:
            raise InputError(
                f"--action-cost names {label!r}, which no row takes.{did_you_mean(label, labels)} "
                f"The actions are: {listed(labels)}."
            )
        costs[index] = cost
    return costs


def _columns_of_actions(labels: Sequence[int | str], names: dict[str, str], notes: Notes) -> dict[int, str]:
    """Returns the column of each action that has one, by the action's index. A name ends with its action's label."""
    indices = {_words(label): index for index, label in enumerate(labels)}
    found: dict[int, str] = {}
    for name, stem in names.items():
        words = _words(stem)
        endings = [words[start:] for start in range(len(words)) if words[start:] in indices]
        if endings:
            found.setdefault(indices[endings[0]], name)
    others = [name for name in names if name not in found.values()]
    if others and len(found) < len(labels):
        raise InputError(
            f"--available cannot tell the action of {listed(others)}. End each column's name with its action's "
            f"label, as in can_{column_name(labels[0])}. The actions are: {listed(map(str, labels))}."
        )
    if others:
        notes.add(f"No row takes the action of {listed(others)}, so it is not among the log's actions.")
    return found


def _words(label: object) -> tuple[str, ...]:
    """Returns the words and numbers in a label, so that the action `No E-Mail` ends the name `can_no_e_mail`."""
    text = re.sub(r"(?<=[^_])-", "_", column_name(label))
    return tuple(re.findall(r"-?\d+|[^\W\d_]+|[^\w\s]", text))


def _uniform_log_density(actions: Actions) -> float:
    if actions.bounds is None:
        raise InputError(
            "--propensity uniform needs the range of continuous actions, which the log does not state. Give the "
            "density, which is 1 divided by that range, or give --actions discrete if they are a few choices."
        )
    low, high = actions.bounds
    return float(-np.log(high - low).sum())


def _check_counts(actions: Actions, expected: Numbers, clusters: Indices | None, notes: Notes) -> None:
    counts = np.bincount(actions.values, minlength=len(expected))
    # A trial may draw one action for a whole cluster, which makes the counts vary more.
    cluster_size = 1 if clusters is None else np.bincount(clusters)[clusters].mean()
    spread = np.sqrt(cluster_size * (expected + 1))
    excess = np.abs(counts - expected) - _ROUNDING_OF_A_CHANCE * expected - _TOLERATED_STANDARD_ERRORS * spread
    if excess.max() > 0:
        worst = int(excess.argmax())
        notes.add(
            f"With the stated propensity, about {expected[worst]:,.0f} rows would take the action "
            f"{(actions.labels or ())[worst]!r}, but {counts[worst]:,} do. Put the true chances in a column, and name "
            "it with --column action_prob=NAME. If they are not known, give --column action_prob= in place of "
            "--propensity.",
            doubt=True,
        )
