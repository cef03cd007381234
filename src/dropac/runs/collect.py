"""Records a log of a policy or a controller at work, with the propensity of every action wherever that is known."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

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
from dropac.inference.policy import Policy
from dropac.maths.streams import Purpose, stream
from dropac.runs.behaviours import Behaviour, ControllerBehaviour, PolicyBehaviour
from dropac.runs.starting import resolved_controller
from dropac.training.rollouts import Episodes, play


class _Decision(NamedTuple):
    columns: np.ndarray
    masks: np.ndarray | None
    action: np.ndarray
    note: Any
    """What the behaviour needs in order to give the action's propensity."""


def collect(
    policy: Any, env: Any, episodes: int = 10, seed: int = 0, explore: float = 0.0, noise: str | None = None
) -> Log:
    """Plays episodes, and returns them as a log. A dropac policy's actions are sampled.

    Args:
        policy: An agent, a policy, the path of one, or "uniform". Or a controller: a function from one observation
            to one action, or an object with Stable-Baselines3's `predict`. It gets propensities only with `explore`.
        env: A Gymnasium id, an environment, or a function that makes one.
        episodes: How many episodes to play.
        seed: Seeds the environment and the actions.
        explore: The probability of a uniformly random action, in place of the policy's. For a controller with
            continuous actions, the standard deviation of the noise added to each, as a share of half their range.
        noise: Corrupts the rewards on purpose, as KIND:LEVEL. The log then holds the corrupted rewards only.
    """
    found = resolved_policy(policy)
    env_kwargs = found.env_kwargs_for(env) if isinstance(found, Policy) else {}
    with opened_for_evaluation(env, env_kwargs, noise, None) as stepper:
        assert stepper is not None
        return record(found, stepper, episodes, seed, explore)


def resolved_policy(policy: Any) -> Any:
    """Returns the argument `policy` of `collect` as a `Policy` or a controller, or None for "uniform"."""
    if isinstance(policy, str | os.PathLike) and os.fspath(policy) == "uniform":
        return None
    return resolved_controller(policy)


def record(policy: Any, stepper: Stepper, episodes: int, seed: int, explore: float) -> Log:
    """As `collect`, in an environment that is open, for a result of `resolved_policy`."""
    episodes = checked("episodes", episodes, Count)
    rng = stream(checked("seed", seed, Whole), Purpose.EXPLORATION)
    explore = checked("explore", explore, Fraction)
    layout, actions = stepper.own_spaces
    if stepper.count > 1 or (isinstance(actions, BoxActions) and actions.whole_numbers):
        raise InputError("collect needs one environment, with discrete actions or a Box of floats.")
    behaviour = _behaviour_of(policy, stepper, explore, rng)
    decisions, outcomes = _played(behaviour, stepper, episodes, seed)
    taken = np.array([each.action for each in decisions])
    available = _available(decisions, actions)
    table = _table(decisions, outcomes, _column_names(policy, layout))
    log_propensities = behaviour.log_propensities([each.note for each in decisions], taken, available)
    if log_propensities is not None:
        table["action_logp"] = log_propensities
    return replace(_as_log(table, actions, taken), available=available, notes=())


def _behaviour_of(policy: Any, stepper: Stepper, explore: float, rng: np.random.Generator) -> Behaviour:
    if policy is None:
        return Behaviour(stepper.own_spaces.actions, 1.0, rng)
    if isinstance(policy, Policy):
        return PolicyBehaviour(policy, stepper, explore, rng)
    return ControllerBehaviour(policy, stepper.own_spaces.actions, explore, rng)


def _played(
    behaviour: Behaviour, stepper: Stepper, episodes: int, seed: int
) -> tuple[list[_Decision], list[Transition]]:
    stepper.serve_columns()
    decisions: list[_Decision] = []
    outcomes: list[Transition] = []

    def act(progress: Episodes) -> np.ndarray:
        action, note = behaviour.act(stepper.observations[0], progress.is_first[0], stepper.masks)
        # The environment may change the array that it is given.
        decisions.append(_Decision(stepper.values[0], stepper.masks, action[0].copy(), note))
        return action

    def watch(progress: Episodes) -> None:
        outcomes.extend(_without_info(step) for step in progress.last_transitions if step is not None)
        # A vector environment may spend a step on a reset, which is no transition.
        del decisions[len(outcomes) :]

    play(act, stepper, episodes, seed, watch)
    return decisions, outcomes


def _without_info(step: Transition) -> Transition:
    """An info may be large, and holds only one thing that a log needs."""
    return step._replace(reward=step.observed_reward, info={})


def _available(decisions: list[_Decision], actions: Actions) -> np.ndarray | None:
    if all(each.masks is None for each in decisions):
        return None
    return np.array([np.ones(actions.size, bool) if each.masks is None else each.masks[0] for each in decisions])


def _table(decisions: list[_Decision], outcomes: list[Transition], names: list[str]) -> dict[str, np.ndarray]:
    table = {
        "reward": np.array([step.reward for step in outcomes]),
        "terminated": np.array([step.terminated for step in outcomes]),
        "truncated": np.array([step.truncated and not step.terminated for step in outcomes]),
    }
    columns = np.transpose([each.columns for each in decisions])
    next_columns = np.transpose([step.next_values for step in outcomes])
    for name, now, then in zip(names, columns, next_columns, strict=True):
        table |= {f"obs_{name}": now, f"next_obs_{name}": then}
    return table


def _column_names(policy: object, env: ObservationLayout) -> list[str]:
    """Returns the environment's names, or those of the log that the policy was trained on."""
    layout = policy.spaces.observations if isinstance(policy, Policy) else env
    order = layout.order_in(env)
    if order is None:
        return [column.key for column in env.columns]
    return [column_key(layout.columns[i].name) for i in np.argsort(order)]


def _as_log(table: dict[str, np.ndarray], actions: Actions, taken: np.ndarray) -> Log:
    if isinstance(actions, Choices):
        log = read_log(table | {"action": actions.labelled(taken)}, actions="discrete")
        return log.matched_to(replace(log.schema, action_labels=tuple(actions.labels.tolist())))
    columns = {f"action_{i}": column for i, column in enumerate(taken.reshape(len(taken), -1).T)}
    low, high = actions.bounds
    return replace(read_log(table | columns, actions="continuous"), action_bounds=(low, high))
