"""Progress on a log, with no simulator: whether the policy beats its clone, and whether more updates gain anything."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dropac.data.logs.fingerprints import Fingerprints
from dropac.data.logs.log import Log
from dropac.data.logs.rows import replay_of
from dropac.data.replay import Replay
from dropac.errors import InputError
from dropac.inference.network import as_params
from dropac.inference.policy import Policy, masked
from dropac.learner.state import Batch, state_to_tree
from dropac.maths.distributions import Categorical
from dropac.maths.intervals import student_quantile
from dropac.ope.episodes import discounted_steps
from dropac.ope.evaluation import logged_value
from dropac.runs.cloning import Clone, fit_clone
from dropac.training.loop import Loop
from dropac.training.rollouts import Score

_CHECK_EVERY = 1024
_FEWEST_CHECKS = 10
_SETTLED = 0.1
"""The value has settled if the last two quarters of its checks differ by less than this share of its whole range."""
_CHECKED_ROWS = 2000
_SCORED_ROWS = 20_000
_FEWEST_TRAINING_ROWS = 1000
"""The critics fit fewer rows so closely that those rows cannot judge them."""
_STRETCHES = 40
"""Rows that follow each other err together, so an interval is over this many stretches of them."""
_LARGEST_RATIO = 20.0
_UNTRIED = math.log(0.01)
"""A discrete action with so much less log-probability than the log's usual one has only Q's guess for a value."""


class HeldOut(NamedTuple):
    """The episodes on which progress is judged."""

    log: Log
    fingerprints: Fingerprints


@dataclass
class Progress:
    """Judges a run against the log's clone: on the `held_out` episodes or, if there are none, on its own."""

    clone: Clone
    held_out: HeldOut | None
    values: list[float] = field(default_factory=list)
    """The policy's mean Q at each check so far."""
    conclusion: Score | None = None
    """The trained policy's score at the step where the run stopped by itself, which may have replaced that policy."""
    _replay: Replay | None = None

    def score(self, loop: Loop) -> Score:
        """Returns the critics' estimate of the policy's gain over the clone, in discounted return, and its interval."""
        if self.conclusion and self.conclusion["score_step"] == loop.state.steps:
            return self.conclusion
        gains = self._gains(loop)
        means = np.array([part.mean() for part in np.array_split(gains, min(_STRETCHES, len(gains)))])
        gain, interval, beats_clone = float(means.mean()), None, False
        if len(means) > 1:
            standard_error = float(means.std(ddof=1)) / math.sqrt(len(means))
            reach = student_quantile(len(means) - 1) * standard_error
            interval, beats_clone = (gain - reach, gain + reach), gain > standard_error
        score = {"gain": gain, "gain_interval": interval, "beats_clone": beats_clone}
        if self.held_out is None:
            return score | {"beats_clone": beats_clone and len(gains) >= _FEWEST_TRAINING_ROWS}
        logged = logged_value(self.held_out.log, loop.config.gamma)
        return score | {"observed_mean": logged + gain * beats_clone, "logged_mean": logged}

    def has_settled(self, loop: Loop) -> bool:
        """Makes a check if one is due, and returns whether it found that the policy's value has stopped changing."""
        if loop.state.steps % _CHECK_EVERY:
            return False
        policy, learner, batch = loop.policy(), loop.learner, self._batch(loop, _CHECKED_ROWS)
        own = learner.distribution.mode(masked(learner.actor.network.apply(policy.actor, batch.seen), batch.masks))
        values = learner.critic.min_q(policy.critics, loop.stats.value_stretch, batch.observation, own)
        self.values.append(float(values.mean()))
        if len(self.values) < _FEWEST_CHECKS:
            return False
        *_, earlier, later = map(np.mean, np.array_split(self.values, 4))
        return bool(abs(later - earlier) < _SETTLED * max(np.ptp([0, *self.values]), 1))

    def conclude(self, loop: Loop) -> None:
        """Leaves the loop with the policy that the evidence favours."""
        self.conclusion = self.score(loop) | {"score_step": loop.state.steps, "stopped_by_itself": True}
        if not self.conclusion["beats_clone"]:
            loop.act_as(self.clone.params)
            warnings.warn("The log shows no gain over its clone, so the policy is now that clone.", stacklevel=6)
        if self.held_out:
            loop.remember(self.held_out.fingerprints)

    def cloned_policy(self, loop: Loop) -> Policy:
        """Returns the loop's policy with the clone as its actor."""
        policy, actor = loop.policy(), loop.learner.actor
        state = actor.acting_as(loop.engine.state(), self.clone.params)
        return replace(
            policy, actor=actor.saved_params(state), training=policy.training | {"learner": state_to_tree(state)}
        )

    def chosen(self, policy: Policy) -> Policy:
        """Returns a policy that was chosen on the held-out episodes, which `ope` must therefore leave out."""
        return replace(policy, seen=[*policy.seen, self.held_out.fingerprints]) if self.held_out else policy

    def to_tree(self) -> dict[str, Any]:
        episodes = {"log": self.held_out.log.to_tree(), "marks": self.held_out.fingerprints} if self.held_out else {}
        return episodes | {"clone": self.clone, "values": self.values, "conclusion": self.conclusion}

    @classmethod
    def from_tree(cls, tree: dict[str, Any], loop: Loop) -> "Progress":
        held_out = HeldOut(Log.from_tree(tree["log"]), tree["marks"]) if "log" in tree else None
        if "clone" not in tree:
            # Format version 3 and below.
            return cls(fit_clone(loop.learner, loop.replay, loop.stats.encoder), held_out)
        params, spread = tree["clone"]
        return cls(Clone(as_params(params), spread), held_out, list(tree["values"]), tree["conclusion"])

    def _gains(self, loop: Loop) -> np.ndarray:
        """Returns, from each row, a doubly robust estimate of the policy's gain over the clone.

        The gain is the policy's Q less the clone's, which adds up along the clone's episodes to the gain in return
        (Kakade & Langford 2002). Where Q mistakes an action's effect, the logged step's TD error corrects it.
        """
        policy, learner, stats, batch = loop.policy(), loop.learner, loop.stats, self._batch(loop, _SCORED_ROWS)
        network, distribution = learner.actor.network, learner.distribution

        def q(observation: np.ndarray, action: np.ndarray) -> np.ndarray:
            return learner.critic.min_q(policy.critics, stats.value_stretch, observation, action)

        cloned_head = masked(network.apply(self.clone.params, batch.seen), batch.masks)
        cloned = distribution.mode(cloned_head)
        own = distribution.mode(masked(network.apply(policy.actor, batch.seen), batch.masks))
        after = distribution.mode(masked(network.apply(policy.actor, batch.next_seen), batch.next_masks))
        reward = learner.denoised_reward(loop.engine.state(), batch, stats)
        discount = loop.config.gamma * (1 - batch.raw.terminated)
        errors = stats.to_critic_units(reward, discount) + discount * q(batch.next_observation, after)
        errors -= q(batch.observation, batch.action)
        gains = q(batch.observation, own) - q(batch.observation, cloned)
        # `ratios` is the policy's importance ratio less the clone's. For continuous actions it is right to first order.
        if learner.layout.discrete:
            log_probs = Categorical().log_probs(cloned_head)
            chance = np.exp((log_probs * batch.action).sum(-1))
            ratios = ((own - cloned) * batch.action).sum(-1) / np.maximum(chance, 1 / _LARGEST_RATIO)
            gains = np.where((log_probs * (own - cloned)).sum(-1) < _UNTRIED, -np.abs(gains), gains)
        else:
            ratios = ((own - cloned) * (batch.action - cloned)).sum(-1) / self.clone.spread**2
        gains = gains + ratios * (errors - errors.mean())
        length = len(gains) / max((batch.raw.continues == 0).sum(), 1)
        return gains * stats.reward_scale * discounted_steps(np.array(length), loop.config.gamma)

    def _batch(self, loop: Loop, most_rows: int) -> Batch:
        replay = self._replay = self._replay or self._packed(loop)
        count = replay.sizes[0]
        packed, chosen_at = loop.learner.gather(replay, np.linspace(0, count - 1, min(count, most_rows), dtype=int))
        return loop.learner.encode(packed, loop.stats, None if replay.closed is None else ~replay.closed[chosen_at])

    def _packed(self, loop: Loop) -> Replay:
        if self.held_out is None:
            return loop.replay
        log, learner = self.held_out.log, loop.learner
        # The training rows' warnings have said what is wrong with the log.
        with warnings.catch_warnings(action="ignore"):
            try:
                return replay_of(log, loop.spaces, learner.layout, learner.distribution, np.zeros(len(log)), None)
            except InputError:
                # None of the rows is a whole transition.
                return loop.replay
