"""The state-action pairs at which everything is measured, and the reference there: Q^π on clean rewards.

π and its entropy bonus are those whose value the critics learn.
"""

import math
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from dropac.diagnostics.simulator import SavedState, Simulator
from dropac.envs.exact import TabularEnv, TabularMDP
from dropac.envs.noise import RewardNoise
from dropac.envs.wrappers import layers
from dropac.inference.network import Params
from dropac.maths.arrays import Array
from dropac.maths.distributions import Categorical
from dropac.runs.checkpoint import Snapshot

_SAMPLED_ACTIONS = 2
_LIKELIEST_ACTIONS = 4
_NEGLIGIBLE_DISCOUNT = 0.02
_MAX_ROLLOUT_STEPS = 1000
_MIN_ROLLOUTS = 3
_RESTORE_COST = 10
"""Restoring a state takes about as long as this many steps."""
_HARMLESS_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, TimeLimit, RewardNoise)
"""These change neither the transitions nor the clean rewards."""


class Pairs(NamedTuple):
    """A few of the policy's actions at each of several states."""

    observation: np.ndarray
    """[states, features]"""
    latents: np.ndarray
    """[states, actions, size]"""
    weights: np.ndarray
    """[states, actions]: each action's share of the policy's expectation at its state."""

    @classmethod
    def at(cls, values: np.ndarray, run: Snapshot, rng: np.random.Generator) -> "Pairs":
        """Takes the likeliest discrete actions, or samples continuous ones, at these stored observations."""
        observation = run.stats.encoder(values)
        head = run.policy.head(values)
        if not run.learner.layout.discrete:
            latents = run.learner.distribution.draw(np.repeat(head[:, None], _SAMPLED_ACTIONS, 1), rng)
            return cls(observation, latents, np.full(latents.shape[:2], 1 / _SAMPLED_ACTIONS))
        chosen = np.argsort(-head, stable=True)[:, :_LIKELIEST_ACTIONS]
        weights = np.exp(Categorical().log_probs(np.take_along_axis(head, chosen, 1).astype(float)))
        return cls(observation, run.learner.layout.latent(chosen[..., None]), weights)

    def q(self, run: Snapshot, critics: tuple[Params, ...]) -> np.ndarray:
        """Returns the critics' estimate as [states, actions], in the reward's units."""
        observation = np.repeat(self.observation[:, None], self.latents.shape[1], 1)
        q = run.learner.critic.min_q(
            critics, run.stats.value_stretch, observation, run.learner.distribution.to_unit(self.latents)
        )
        return run.stats.to_reward_units(q.astype(float))


class Reference(NamedTuple):
    kind: Literal["exact", "rollouts"]
    values: np.ndarray
    """[rollouts, states, actions]. The first axis has length 1 if they are exact."""
    bootstrapped: float = 0.0
    """The mean discount at which the critic replaced the rest of a rollout."""


def find_reference(
    run: Snapshot,
    simulator: Simulator,
    states: list[SavedState],
    latents: np.ndarray,
    steps: int,
    rng: np.random.Generator,
) -> Reference:
    """Returns Q^π at the pairs: exactly if the task's tables are known, and otherwise from about `steps` steps."""
    mdp = _tables_of(simulator.env) if run.config.gamma < 1 else None
    if mdp is not None:
        return Reference("exact", _exact_q(run, simulator, mdp, states, latents)[None])
    rollout = _Rollout(run, simulator)
    actions = run.learner.distribution.to_unit(latents)
    rounds: list[list[list[tuple[float, float]]]] = []
    while len(rounds) < _MIN_ROLLOUTS or rollout.steps < steps:
        # The actions at one state share a seed, which makes the differences between them more precise.
        starts = zip(states, actions, rng.integers(2**62, size=len(states)).tolist(), strict=True)
        rounds.append([[rollout(state, action, seed) for action in choices] for state, choices, seed in starts])
    values, discounts = np.moveaxis(np.array(rounds), -1, 0)
    return Reference("rollouts", values, float(discounts.mean()))


class _Rollout:
    """Follows π from a state-action pair, until the episode ends or the discount is negligible."""

    def __init__(self, run: Snapshot, simulator: Simulator) -> None:
        self.steps = 0
        """The cost of all rollouts so far."""
        self._run = run
        self._simulator = simulator
        long_enough = (n for n in range(1, _MAX_ROLLOUT_STEPS) if run.config.gamma**n <= _NEGLIGIBLE_DISCOUNT)
        self._horizon = next(long_enough, _MAX_ROLLOUT_STEPS)
        self._act = jax.jit(self._action_and_bonus)

    def __call__(self, start: SavedState, action: np.ndarray, seed: int) -> tuple[float, float]:
        """Returns the discounted return, and the discount at which the critic replaced the rest."""
        rng = np.random.default_rng(seed)
        self._simulator.restore(start, rng)
        self.steps += _RESTORE_COST
        draw: Any = rng.gumbel if self._run.learner.layout.discrete else rng.standard_normal
        total = 0.0
        discount = 1.0
        for noise in draw(size=(self._horizon, len(action))).astype(np.float32):
            transition = self._simulator.step(action)
            self.steps += 1
            total += discount * transition.clean_reward
            discount *= self._run.config.gamma
            if transition.terminated:
                return total, 0.0
            output = np.asarray(self._act(transition.next_values, noise))
            action = output[:-1]
            total += discount * float(output[-1])
            if transition.truncated:
                break
        return total + discount * self._critic_value(transition.next_values, action), discount

    def _action_and_bonus(self, values: Array, noise: Array) -> Array:
        """Returns both in one array, because fetching an array from JAX costs as much as the network does."""
        run = self._run
        head = run.learner.policy_head(run.state, run.stats.encoder(values[None]))
        action, entropy_bonus = run.learner.actor.propose(head, noise[None])
        if run.learner.layout.discrete:
            action = Categorical().mode(jnp.log(action) + noise)
        return jnp.append(action[0], run.state.alpha * entropy_bonus * run.stats.reward_scale)

    def _critic_value(self, values: np.ndarray, action: np.ndarray) -> float:
        run = self._run
        q = run.learner.critic.min_q(
            run.state.critics.target_params, run.stats.value_stretch, run.stats.encoder(values), action
        )
        return float(run.stats.to_reward_units(q))


def _exact_q(
    run: Snapshot, simulator: Simulator, mdp: TabularMDP, states: list[SavedState], latents: np.ndarray
) -> np.ndarray:
    stepper = simulator.stepper
    stepper.show(range(mdp.states))
    actions = stepper.spaces.actions
    # A policy from a log knows only the actions that were logged.
    known = actions.from_unit(np.eye(actions.size))
    policy = np.zeros((mdp.states, mdp.actions))
    policy[:, known] = np.exp(Categorical().log_probs(run.policy.head(stepper.values).astype(float)))
    indices = np.array([[state.observation] for state in states])
    return mdp.q(policy, run.config.gamma)[indices, actions.from_unit(latents)]


def _tables_of(env: gym.Env) -> TabularMDP | None:
    """Returns the MDP of a tabular task of dropac, or the one that Gymnasium's toy-text tasks publish as `P`."""
    *wrappers, core = layers(env)
    if not all(isinstance(wrapper, _HARMLESS_WRAPPERS) for wrapper in wrappers):
        return None
    if isinstance(core, TabularEnv):
        return core.mdp
    is_published = type(core).__module__.startswith("gymnasium.envs.toy_text.") and hasattr(core, "P")
    # Taxi's table leaves out its option of a passenger who changes destination.
    return _mdp_from_outcomes(vars(core)["P"]) if is_published and not vars(core).get("fickle_passenger") else None


def _mdp_from_outcomes(outcomes: dict[int, dict[int, list[tuple[float, int, float, bool]]]]) -> TabularMDP:
    states, actions = len(outcomes), len(outcomes[0])
    transitions, ending = np.zeros((2, states, actions, states))
    rewards = np.zeros((states, actions))
    for state, action in np.ndindex(states, actions):
        for probability, next_state, reward, terminated in outcomes[state][action]:
            transitions[state, action, next_state] += probability
            ending[state, action, next_state] += probability * terminated
            rewards[state, action] += probability * reward
    return TabularMDP(transitions, rewards, np.full(states, 1 / states), ending / transitions.clip(math.ulp(0)))
