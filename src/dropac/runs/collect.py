"""Records a log of a policy at work, with the exact propensity of every action."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from dropac.checks import Count, Fraction, Whole, checked
from dropac.data.logs.log import Log
from dropac.data.logs.read import read_log
from dropac.envs.source import opened_for_evaluation
from dropac.envs.stepping import Stepper, Transition
from dropac.errors import InputError
from dropac.inference.actions import Actions, BoxActions
from dropac.inference.fields import column_key
from dropac.inference.policy import Policy, load
from dropac.maths.distributions import ClippedGaussian
from dropac.maths.streams import Purpose, stream
from dropac.training.collector import uniform_actions
from dropac.training.episodes import Episodes
from dropac.training.rollouts import play


def collect(
    policy: Any, env: Any, episodes: int = 10, seed: int = 0, explore: float = 0.0, noise: str | None = None
) -> Log:
    """Plays `episodes` with sampled actions. The policy is an agent, a `Policy`, a path, or "uniform".

    With probability `explore`, an action is drawn uniformly instead. The log holds observed rewards only.
    """
    if isinstance(policy, str | os.PathLike):
        policy = None if policy == "uniform" else load(policy)
    policy = getattr(policy, "policy", policy)
    if policy is not None and not isinstance(policy, Policy):
        raise InputError('collect needs a dropac policy, or "uniform": only their propensities are known.')
    with opened_for_evaluation(env, policy.env_kwargs_for(env) if policy else {}, noise, None) as stepper:
        assert stepper is not None
        return record(policy, stepper, episodes, seed, explore)


def record(policy: Policy | None, stepper: Stepper, episodes: int, seed: int, explore: float) -> Log:
    """With no policy, every action is uniform."""
    episodes, seed = checked("episodes", episodes, Count), checked("seed", seed, Whole)
    explore = 1.0 if policy is None else checked("explore", explore, Fraction)
    actions, rng = stepper.own_spaces.actions, stream(seed, Purpose.EXPLORATION)
    if stepper.count > 1 or (isinstance(actions, BoxActions) and actions.whole_numbers):
        raise InputError("collect needs one environment, with Discrete actions or a Box of floats.")
    if policy is not None:
        stepper.serve(policy.spaces)
        policy = replace(policy, spaces=stepper.spaces)
    stepper.serve_columns()
    seen: list[np.ndarray] = []
    taken: list[np.ndarray] = []
    outcomes: list[Transition] = []

    def act(columns: np.ndarray) -> np.ndarray:
        if policy is None or rng.random() < explore:
            action = actions.from_unit(uniform_actions(actions, 1, rng)[0])
        else:
            action = policy.act(policy.spaces.observations.from_columns(columns), rng)
        seen.append(columns[0])
        taken.append(action[0].copy())
        return action

    def watch(progress: Episodes) -> None:
        outcomes.extend(step._replace(info={}) for step in progress.last_transitions if step is not None)
        del seen[len(outcomes) :], taken[len(outcomes) :]

    play(act, stepper, episodes, seed, watch)
    observations, logged = np.array(seen), np.array(taken)
    following, rewards, _, terminated, truncated, _ = map(np.array, zip(*outcomes, strict=True))
    table = {"reward": rewards, "terminated": terminated, "truncated": truncated & ~terminated}
    table |= {"action_logp": _log_propensities(policy, actions, explore, observations, logged)}
    return _as_log(policy, actions, table, observations, following, logged)


def _log_propensities(
    policy: Policy | None, actions: Actions, explore: float, observations: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    uniform = np.full(len(taken), uniform_actions(actions, 0, np.random.default_rng())[1])
    if isinstance(actions, BoxActions):
        uniform -= actions.log_volume(np.ones(actions.size))
    if policy is None or explore == 1:
        return uniform
    own = np.full(len(taken), -np.inf)
    known = np.isin(taken, getattr(policy.spaces.actions, "labels", ())) if actions.discrete else slice(None)
    own[known] = policy.log_prob(policy.spaces.observations.from_columns(observations[known]), taken[known])
    if explore == 0:
        return own
    if isinstance(policy.distribution, ClippedGaussian):
        # An action on a bound has a probability, beside which any density counts for nothing.
        uniform[(np.abs(policy.spaces.actions.to_unit(taken)) >= 1).any(-1)] = -np.inf
    return np.logaddexp(math.log1p(-explore) + own, math.log(explore) + uniform)


def _as_log(
    policy: Policy | None,
    actions: Actions,
    table: dict[str, np.ndarray],
    observations: np.ndarray,
    following: np.ndarray,
    taken: np.ndarray,
) -> Log:
    """A policy from a log gets its own column names back."""
    schema = policy and policy.spaces.observations.schema
    names = [str(index) for index in range(observations.shape[1])]
    if schema and len(schema.observation_columns) == len(names):
        names = [column_key(column.name) for column in schema.observation_columns]
    for stem, values in (("obs", observations), ("next_obs", following)):
        table |= {f"{stem}_{name}": column for name, column in zip(names, values.T, strict=True)}
    if not isinstance(actions, BoxActions):
        log = read_log(table | {"action": taken}, actions="discrete")
        return replace(log.matched_to(replace(log.schema, action_labels=tuple(actions.labels.tolist()))), notes=())
    table |= {f"action_{index}": column for index, column in enumerate(taken.reshape(len(taken), -1).T)}
    return replace(read_log(table, actions="continuous"), action_bounds=tuple(actions.bounds), notes=())  # type: ignore[arg-type]
