"""Q^π at the fixed pairs, on clean rewards. π and the entropy bonus are those that the critic learns about."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from dropac.diagnostics.simulator import Anchor, Simulator, layers
from dropac.envs.exact import TabularEnv, TabularMDP
from dropac.envs.noise import RewardNoise
from dropac.learner.state import alpha_of
from dropac.maths.arrays import Array
from dropac.maths.distributions import Categorical
from dropac.runs.checkpoint import Snapshot

_NEGLIGIBLE_DISCOUNT, _LONGEST_ROLLOUT = 0.02, 1000
_FEWEST_ROLLOUTS, _STEPS_IN_A_RESTORE = 3, 10
_LEAVE_THE_TASK_AS_IT_IS = (OrderEnforcing, PassiveEnvChecker, TimeLimit, RewardNoise)


class Reference(NamedTuple):
    kind: Literal["exact", "rollouts"]
    values: np.ndarray
    """[rollouts, states, actions], with a first axis of 1 if exact."""
    bootstrapped: float = 0.0


def reference(
    loop: Snapshot,
    simulator: Simulator,
    anchors: list[Anchor],
    latents: np.ndarray,
    steps: int,
    rng: np.random.Generator,
) -> Reference:
    mdp = _table_of(simulator.env) if loop.config.gamma < 1 else None
    if mdp is not None:
        return _exact(loop, simulator, mdp, anchors, latents)
    rollout, actions = _Rollout(loop, simulator), simulator.distribution.to_unit(latents)
    rounds: list[Any] = []
    while len(rounds) < _FEWEST_ROLLOUTS or rollout.steps < steps:
        # The actions of one state share their future's randomness, which sharpens the differences between them.
        starts = zip(anchors, actions, rng.integers(2**62, size=len(anchors)), strict=True)
        rounds.append([[rollout(anchor, action, seed) for action in some] for anchor, some, seed in starts])
    values, discounts = np.moveaxis(np.array(rounds), -1, 0)
    return Reference("rollouts", values, float(discounts.mean()))


class _Rollout:
    def __init__(self, loop: Snapshot, simulator: Simulator) -> None:
        self.loop, self.simulator, self.state, self.steps = loop, simulator, loop.state, 0
        short = (n for n in range(1, _LONGEST_ROLLOUT) if loop.config.gamma**n <= _NEGLIGIBLE_DISCOUNT)
        self.horizon = next(short, _LONGEST_ROLLOUT)
        self._act = jax.jit(self._action_and_bonus)

    def __call__(self, anchor: Anchor, action: np.ndarray, seed: int) -> tuple[float, float]:
        """The discounted return, and the discount at which the critic took over."""
        loop, rng, total, discount = self.loop, np.random.default_rng(seed), 0.0, 1.0
        self.simulator.place(anchor, rng)
        self.steps += _STEPS_IN_A_RESTORE
        draw = rng.gumbel if loop.learner.layout.discrete else rng.standard_normal
        for noise in draw(size=(self.horizon, len(action))).astype(np.float32):
            outcome, self.steps = self.simulator.step(action), self.steps + 1
            total, discount = total + discount * outcome.clean_reward, discount * loop.config.gamma
            if outcome.terminated:
                return total, 0.0
            output = np.asarray(self._act(outcome.next_features, noise))
            action, total = output[:-1], total + discount * float(output[-1])
            if outcome.truncated:
                break
        rest = loop.learner.q(self.state.critics.target_params, loop.stats.encoder(outcome.next_features), action)
        return total + discount * float(rest * loop.stats.reward_scale), discount

    def _action_and_bonus(self, features: Array, noise: Array) -> Array:
        """In one array, because each that comes back from JAX costs as much as the network."""
        learner, scales = self.loop.learner, self.loop.stats
        head = learner.policy_head(self.state, scales.encoder(features[None]))
        action, entropy = learner.rule.propose(head, noise[None])
        if learner.layout.discrete:
            action = Categorical().mode(jnp.log(action) + noise)
        return jnp.append(action[0], alpha_of(self.state) * entropy * scales.reward_scale)


def _exact(
    loop: Snapshot, simulator: Simulator, mdp: TabularMDP, anchors: list[Anchor], latents: np.ndarray
) -> Reference:
    stepper = simulator.stepper
    stepper.show(range(mdp.states))
    table, actions = np.zeros((mdp.states, mdp.actions)), stepper.spaces.actions
    # A policy from a log knows only the actions that were logged.
    known = actions.from_unit(np.eye(actions.size))
    table[:, known] = np.exp(Categorical().log_probs(loop.policy.head(stepper.features).astype(float)))
    states = np.array([[anchor.observation] for anchor in anchors])
    return Reference("exact", mdp.q(table, loop.config.gamma)[states, actions.from_unit(latents)][None])


def _table_of(env: Any) -> TabularMDP | None:
    """That of dropac's tabular tasks, or the one that Gymnasium's toy-text tasks publish as `P`."""
    *wrappers, core = layers(env)
    if not all(isinstance(wrapper, _LEAVE_THE_TASK_AS_IT_IS) for wrapper in wrappers):
        return None
    if isinstance(core, TabularEnv):
        return core.mdp
    published = type(core).__module__.startswith("gymnasium.envs.toy_text.") and hasattr(core, "P")
    # Taxi's fickle passenger is not in its table.
    return _from_outcomes(vars(core)["P"]) if published and not vars(core).get("fickle_passenger") else None


def _from_outcomes(outcomes: dict[int, dict[int, list[tuple[float, int, float, bool]]]]) -> TabularMDP:
    states, actions = len(outcomes), len(outcomes[0])
    transitions, ending = np.zeros((2, states, actions, states))
    rewards = np.zeros((states, actions))
    for state, action in np.ndindex(states, actions):
        for probability, following, reward, terminated in outcomes[state][action]:
            transitions[state, action, following] += probability
            ending[state, action, following] += probability * terminated
            rewards[state, action] += probability * reward
    return TabularMDP(transitions, rewards, np.full(states, 1 / states), ending / transitions.clip(math.ulp(0)))
