"""The policies that are to be scored: their names, and the episodes on which that is fair."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dropac.data.logs.fingerprints import seen_episodes
from dropac.data.logs.log import Log
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.ope.cross_fitted import held_out_actions
from dropac.ope.episodes import on_rows
from dropac.ope.policies import UNIFORM, PolicyLike, resolve
from dropac.ope.rules import Listed, is_listed, listed

QFunction: TypeAlias = Callable[..., ArrayLike]
Policies: TypeAlias = list[Any] | tuple[PolicyLike, ...] | Mapping[str, PolicyLike]


class Candidate(NamedTuple):
    name: str
    policy: Any
    """As `resolve` gives it."""
    file: Path | None = None
    q_function: QFunction | None = None


def candidates_of(policies: Policies, q_function: QFunction | Sequence[QFunction | None] | None) -> list[Candidate]:
    if not policies:
        raise InputError("There is no policy to evaluate. Give one or more.")
    named = policies if isinstance(policies, Mapping) else dict(zip(_names(policies), policies, strict=True))
    functions = list(q_function) if isinstance(q_function, Sequence) else [q_function] * len(named)
    if len(functions) != len(named) or not all(each is None or callable(each) for each in functions):
        raise InputError("q_function must be a function of observations and actions, or a list with one a policy.")
    pairs = zip(named.items(), functions, strict=True)
    return [Candidate(str(name), *resolve(policy), function) for (name, policy), function in pairs]


def _names(policies: Sequence[PolicyLike]) -> list[str]:
    names = list(map(_name, policies))
    return [name if names.count(name) == 1 else f"{name} {place}" for place, name in enumerate(names, 1)]


def _name(policy: PolicyLike) -> str:
    if isinstance(policy, str | os.PathLike):
        return os.fspath(policy)
    own = getattr(policy, "name" if is_listed(policy) else "__name__", None)
    return own if own and isinstance(own, str) else type(policy).__name__


def lists_actions(policy: object) -> bool:
    """Whether a list holds each row's action or probabilities, and not policies. Labels recur; paths do not."""
    if not isinstance(policy, list) or not policy:
        return False
    if all(isinstance(each, str) for each in policy):
        return len(set(policy)) < len(policy) and not any(each == UNIFORM or is_listed(each) for each in set(policy))
    return isinstance(policy[0], int | float | np.generic | list)


def unseen_episodes(log: Log, policies: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Returns a mask of the episodes that can score all these policies fairly, and any doubts about that."""
    seen = np.zeros(log.n_episodes, bool)
    doubts: list[str] = []
    for policy in policies:
        if isinstance(policy, Policy) and policy.cross_fit is None:
            found = seen_episodes(log, policy.seen)
            seen |= found.episodes
            doubts += found.doubts
    seen = np.isin(log.episode_clusters, log.episode_clusters[seen])
    if seen.all():
        raise InputError(
            "No episode is left to score: a policy was trained or selected on every one in this log, and would "
            "look better than it is. Use other episodes, or train with some held out."
        )
    return ~seen, doubts


def on_unseen_episodes(log: Log, candidates: list[Candidate]) -> tuple[Log, list[Candidate]]:
    """Returns the episodes that no policy was trained or selected on, and the policies as they act in those."""
    unseen, doubts = unseen_episodes(log, [each.policy for each in candidates])
    rows = slice(None) if unseen.all() else on_rows(log, unseen)
    notes = log.notes
    acting = []
    for each in candidates:
        if is_listed(each.policy):
            each = each._replace(policy=Listed(listed(each.policy, log).entries[rows]))
        elif isinstance(each.policy, Policy) and (held_out := held_out_actions(log, each.policy)):
            each = each._replace(policy=Listed(held_out.actions[rows]))
            doubts += held_out.doubts
            notes = tuple(dict.fromkeys([*notes, *held_out.notes]))
        acting.append(each)
    return replace(log if unseen.all() else log.select(unseen), doubts=(*log.doubts, *doubts), notes=notes), acting
