"""Records a log of a policy at work, with the exact propensity of every action."""

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dropac.checks import Count, Fraction, Whole, checked
from dropac.data.logs.log import Log
from dropac.data.logs.read import read_log
from dropac.envs.source import opened_for_evaluation
from dropac.envs.stepping import Stepper, Transition
from dropac.errors import InputError
from dropac.inference.actions import Actions, BoxActions, Choices
from dropac.inference.fields import column_key
from dropac.inference.observations import ObservationLayout
from dropac.inference.policy import Policy, load
from dropac.maths.distributions import ClippedGaussian
from dropac.maths.streams import Purpose, stream
from dropac.training.exploration import uniform_actions
from dropac.training.rollouts import Episodes, play

if TYPE_CHECKING:
    from dropac.agents.agent import Agent


def collect(
    policy: "Agent | Policy | str | os.PathLike[str]",
    env: Any,
    episodes: int = 10,
    seed: int = 0,
    explore: float = 0.0,
    noise: str | None = None,
) -> Log:
    """Plays episodes with sampled actions, and returns them as a log.

    Args:
        policy: An agent, a policy, the path of one, or "uniform".
        env: A Gymnasium id, an environment, or a function that makes one.
        episodes: How many episodes to play.
        seed: Seeds the environment and the actions.
        explore: The probability of a uniformly random action, in place of the policy's.
        noise: Corrupts the rewards on purpose, as KIND:LEVEL. The log then holds the corrupted rewards only.
    """
    found: object
    if isinstance(policy, str | os.PathLike):
        found = None if policy == "uniform" else load(policy)
    else:
        found = getattr(policy, "policy", policy)
    if found is not None and not isinstance(found, Policy):
        raise InputError('collect needs a dropac policy, or "uniform": only their propensities are known.')
    with opened_for_evaluation(env, found.env_kwargs_for(env) if found else {}, noise, None) as stepper:
        assert stepper is not None
        return record(found, stepper, episodes, seed, explore)


def record(policy: Policy | None, stepper: Stepper, episodes: int, seed: int, explore: float) -> Log:
    """As `collect`, in an environment that is open. With no policy, every action is uniform."""
    episodes = checked("episodes", episodes, Count)
    rng = stream(checked("seed", seed, Whole), Purpose.EXPLORATION)
    explore = 1.0 if policy is None else checked("explore", explore, Fraction)
    layout, actions = stepper.own_spaces
    if stepper.count > 1 or (isinstance(actions, BoxActions) and actions.whole_numbers):
        raise InputError("collect needs one environment, with Discrete actions or a Box of floats.")
    if policy is not None:
        stepper.serve(policy.spaces)
        policy = replace(policy, spaces=stepper.spaces)
        _require_inside(policy.spaces.actions)
    read = stepper.spaces.observations.reader_of(layout)
    stepper.serve_columns()
    numbers, values, taken = [], [], []
    outcomes: list[Transition] = []

    def act(episodes: Episodes) -> np.ndarray:
        numbers.append(stepper.values[0])
        values.append(read(stepper.observations[0]))
        if policy is None or rng.random() < explore:
            action = actions.from_unit(uniform_actions(actions, 1, rng)[0])
        else:
            action = policy.act(values[-1][None], rng)
        taken.append(action[0].copy())
        return action

    def watch(progress: Episodes) -> None:
        outcomes.extend(step._replace(info={}) for step in progress.last_transitions if step is not None)
        # A vector environment may spend a step on a reset, which is no transition.
        del numbers[len(outcomes) :], values[len(outcomes) :], taken[len(outcomes) :]

    play(act, stepper, episodes, seed, watch)
    next_numbers = np.array([step.next_values for step in outcomes])
    table = {
        "reward": np.array([step.observed_reward for step in outcomes]),
        "terminated": np.array([step.terminated for step in outcomes]),
        "truncated": np.array([step.truncated and not step.terminated for step in outcomes]),
    }
    table["action_logp"] = _log_propensities(policy, actions, explore, np.array(values), np.array(taken))
    for name, now, then in zip(_column_names(policy, layout), np.transpose(numbers), next_numbers.T, strict=True):
        table |= {f"obs_{name}": now, f"next_obs_{name}": then}
    return _as_log(table, actions, np.array(taken))


def _require_inside(actions: Actions) -> None:
    if isinstance(actions, BoxActions) and actions.is_clipped:
        raise InputError(
            f"The policy's log had actions beyond the environment's {actions}, so the propensities of its clipped "
            "actions are not known. Train it with the environment named: --env, or from_log(log, env=)."
        )


def _log_propensities(
    policy: Policy | None, actions: Actions, explore: float, values: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    """Returns those of the mixture of the policy and, with probability `explore`, a uniform one."""
    uniform = np.full(len(taken), actions.uniform_log_prob)
    if policy is None or explore == 1:
        return uniform
    own = policy.log_prob(values, taken)
    if explore == 0:
        return own
    if isinstance(policy.distribution, ClippedGaussian):
        # An action on a bound of the policy's has a probability, beside which any density counts for nothing.
        on_bound = (np.abs(policy.spaces.actions.to_unit(taken)) >= 1).any(-1)
        uniform[on_bound & np.isfinite(own)] = -np.inf
    return np.logaddexp(math.log1p(-explore) + own, math.log(explore) + uniform)


def _column_names(policy: Policy | None, env: ObservationLayout) -> list[str]:
    """Returns the environment's names, or those of the log that the policy was trained on."""
    layout = env if policy is None else policy.spaces.observations
    order = layout.order_in(env)
    if order is None:
        return [column.key for column in env.columns]
    return [column_key(layout.columns[i].name) for i in np.argsort(order)]


def _as_log(table: dict[str, np.ndarray], actions: Actions, taken: np.ndarray) -> Log:
    if isinstance(actions, Choices):
        log = read_log(table | {"action": taken}, actions="discrete")
        return replace(log.matched_to(replace(log.schema, action_labels=tuple(actions.labels.tolist()))), notes=())
    columns = {f"action_{i}": column for i, column in enumerate(taken.reshape(len(taken), -1).T)}
    low, high = actions.bounds
    return replace(read_log(table | columns, actions="continuous"), action_bounds=(low, high), notes=())
