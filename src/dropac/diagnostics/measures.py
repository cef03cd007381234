"""Computes the figures of a diagnosis: of a target, of the policy gradient, of the reward model and of the buffer.

Repeated draws of a quantity lie along the first axis. Windows are [window, windows, width] packed rows.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.diagnostics.learners import TargetLearner
from dropac.diagnostics.reference import Pairs, Reference
from dropac.diagnostics.results import ReferenceFigures, RewardModelFigures
from dropac.diagnostics.simulator import Continuations
from dropac.inference.network import Params
from dropac.learner.denoising import noise_variance
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats
from dropac.learner.update import target_terms
from dropac.maths.arrays import Array
from dropac.maths.intervals import effective_sample_size
from dropac.maths.recursion import trace_lengths
from dropac.runs.checkpoint import Snapshot


class Errors(NamedTuple):
    bias: float
    bias_error: float
    rms_bias: float
    variance: float
    mse: float


def errors(estimates: np.ndarray, reference: np.ndarray) -> Errors:
    """Returns the errors of `estimates`, averaged over all axes but the first."""
    estimates, reference = (draws.reshape(len(draws), -1) for draws in (estimates, reference))
    gap = estimates.mean(0) - reference.mean(0)
    # Sampling noise alone makes the squared gap positive, so its share is subtracted.
    squared_bias = np.maximum(np.mean(gap**2 - _variance_of_mean(estimates) - _variance_of_mean(reference)), 0)
    bias_error = np.sqrt(_variance_of_mean(estimates.mean(1)) + _variance_of_mean(reference.mean(1)))
    variance = _variance(estimates).mean()
    return Errors(*map(float, (gap.mean(), bias_error, np.sqrt(squared_bias), variance, squared_bias + variance)))


def _variance(draws: np.ndarray) -> np.ndarray:
    """A single draw is taken to be exact."""
    return draws.var(0, ddof=1) if len(draws) > 1 else np.zeros(draws.shape[1:])


def _variance_of_mean(draws: np.ndarray) -> np.ndarray:
    return _variance(draws) / len(draws)


class FrozenTarget:
    """A target with its critics and models fixed. It measures each window's first row, whose trace is longest.

    `noise` is standard normal, [2, window, windows, actions]. Targets that share it differ less by chance.
    """

    def __init__(self, target: TargetLearner, noise: np.ndarray) -> None:
        self._target = target
        self._window = target.learner.config.window
        self._reward_scale = float(target.stats.reward_scale)
        self._noise = np.concatenate(noise[:, : self._window].swapaxes(0, 1), axis=1)

    def returns(self, windows: np.ndarray) -> np.ndarray:
        """Returns the target's value for each window, in the reward's units."""
        return self._target.stats.to_reward_units(self._first_rows(windows, self._target.stats)[0])

    def trace_length(self, windows: np.ndarray) -> float:
        return float(self._first_rows(windows, self._target.stats)[1].mean())

    def noise_gain(self, windows: np.ndarray) -> float:
        """Returns Σ (∂G / ∂r_t)². The built-in targets are linear in the rewards, so a finite difference is exact."""
        returns = self.returns(windows)
        gain = 0.0
        for step in range(self._window):
            shifted = windows.copy()
            shifted[step, :, self._target.learner.layout.columns.reward] += self._reward_scale
            gain += float(np.mean(((self.returns(shifted) - returns) / self._reward_scale) ** 2))
        return gain

    def eta(self, windows: np.ndarray) -> float | None:
        """Returns η, or None if the target does not depend on it."""
        stats = self._target.stats
        denoised, raw = (self._first_rows(windows, stats._replace(eta=np.float32(eta))) for eta in (0, 1))
        return None if np.array_equal(denoised, raw) else float(stats.eta)

    def _first_rows(self, windows: np.ndarray, stats: RunningStats) -> np.ndarray:
        rows = np.concatenate(windows[: self._window])
        return np.array(_returns_and_lengths(self._target.learner, self._target.state, stats, rows, self._noise), float)


@partial(jax.jit, static_argnums=0)
def _returns_and_lengths(
    learner: Learner, state: LearnerState, stats: RunningStats, rows: Array, noise: Array
) -> Array:
    terms = target_terms(learner, stats, state, learner.encode(rows, stats), noise)
    returns, trace = learner.target.compute(terms, learner.config)
    lengths = jnp.ones_like(returns) if trace is None else trace_lengths(trace)
    return jnp.stack([returns[0], lengths[0]])


def policy_gradients(run: Snapshot, pairs: Pairs, q: np.ndarray) -> np.ndarray:
    """Returns the mean of ∇ log π(a|s) · (Q(s, a) − V(s)), as [draws, parameters], for [draws, states, actions] `q`.

    This score-function form needs Q only at the pairs, so critics and rollouts go through the same linear map.
    """
    advantages = q - (pairs.weights * q).sum(-1, keepdims=True)
    gradients = []
    for weights in (pairs.weights * advantages / len(pairs.weights)).astype(np.float32):
        gradient = _weighted_score(run.learner, run.policy.actor, pairs.observation, pairs.latents, weights)
        gradients.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)], dtype=float))
    return np.array(gradients)


@partial(jax.jit, static_argnums=0)
@partial(jax.grad, argnums=1)
def _weighted_score(learner: Learner, actor: Params, observation: Array, latents: Array, weights: Array) -> Array:
    head = learner.actor.network.apply(actor, observation)
    return (weights * learner.distribution.log_prob(head[:, None], latents)).sum()


def critic_gradients(run: Snapshot, pairs: Pairs, states: list[LearnerState]) -> np.ndarray:
    """Returns the policy gradient that the critics of each state give."""
    count = run.learner.actor.n_actor_critics
    return policy_gradients(run, pairs, np.array([pairs.q(run, state.critics.params[:count]) for state in states]))


def gradient_figures(refitted: np.ndarray, reference: np.ndarray | None, own: np.ndarray) -> dict[str, float]:
    """Returns the figures of the `refitted` gradients, or none if they are zero or not finite.

    The unit is the length of the `reference` gradient or, without one, of the gradient from the run's `own` critics.
    """
    unit = np.linalg.norm((own if reference is None else reference).mean(0))
    lengths = np.linalg.norm(refitted, axis=1)
    if not (unit > 0 and np.isfinite(lengths).all() and lengths.all()):
        return {}
    figures = {"gradient_variance": _variance(refitted).sum() / unit**2}
    if reference is not None:
        # The reference's noise is not subtracted. It is often the larger part, and the result would then be 0.
        distance = errors(refitted, reference.mean(0, keepdims=True)).rms_bias * np.sqrt(refitted.shape[1])
        figures["gradient_bias"] = distance / unit
        figures["gradient_cosine"] = np.mean(refitted @ reference.mean(0) / lengths) / unit
    return {name: float(value) for name, value in figures.items()}


def reference_figures(run: Snapshot, pairs: Pairs, reference: Reference) -> ReferenceFigures:
    """Returns how precise the reference is, and how far the run's own critics are from it."""
    critic = errors(pairs.q(run, run.state.critics.target_params)[None], reference.values)
    gradients = policy_gradients(run, pairs, reference.values)
    length = np.linalg.norm(gradients.mean(0))
    return ReferenceFigures(
        kind=reference.kind,
        pairs=reference.values[0].size,
        rollouts=len(reference.values) if reference.kind == "rollouts" else 0,
        mean=float(reference.values.mean()),
        standard_error=float(np.sqrt(_variance_of_mean(reference.values).mean())),
        bootstrapped=reference.bootstrapped,
        critic_bias=critic.bias,
        critic_rms_bias=critic.rms_bias,
        gradient_error=float(np.sqrt(_variance_of_mean(gradients).sum()) / length) if length > 0 else None,
    )


def reward_model_figures(target: TargetLearner, continuations: Continuations | None) -> RewardModelFigures:
    """Returns the reward model's error. Without a simulator, the rule for η splits it into noise and misfit."""
    eta = float(target.stats.eta)
    if continuations is None:
        squared_error, noise = held_out_error_and_noise(target)
        return RewardModelFigures(eta, squared_error**0.5, noise**0.5, (squared_error - noise) ** 0.5, None, None)
    layout = target.learner.layout
    rows = continuations.rows[0].reshape(-1, layout.width)
    observed = continuations.by_draw(layout.unpack(rows).reward)
    predicted = continuations.by_draw(target.predicted_reward(rows))
    misfit = predicted - continuations.by_draw(continuations.clean_reward)
    largest = float(np.abs(misfit.mean(0)).max())
    gamma = target.learner.config.gamma
    return RewardModelFigures(
        eta=eta,
        held_out_rmse=float(np.sqrt(np.mean((predicted - observed) ** 2))),
        noise_std=float(np.sqrt(_variance(observed).mean())),
        misfit_rms=errors(misfit, np.zeros_like(misfit[:1])).rms_bias,
        largest_misfit=largest,
        q_bound=(1 - eta) * largest / (1 - gamma) if gamma < 1 else None,
    )


def held_out_error_and_noise(target: TargetLearner) -> tuple[float, float]:
    """Returns the reward model's mean squared error on held-out rewards, and the part of it that is noise."""
    rewards, residuals = target.held_out
    return float(np.mean(residuals**2)), noise_variance(rewards, residuals)


def effective_sample_shares(run: Snapshot, windows: np.ndarray) -> dict[str, float | None]:
    """Returns the effective sample size of the uncapped ratios π/μ, as a share of the windows whose μ is known."""
    batch = run.learner.encode(windows, run.stats)
    rows = batch.raw
    head = run.learner.policy_head(run.state, batch.observation)
    log_ratios = run.learner.distribution.log_prob(head.astype(float), rows.action) - rows.log_mu
    log_ratios[rows.log_mu == UNKNOWN_LOG_MU] = np.nan
    in_episode = np.cumprod([np.ones(windows.shape[1]), *rows.continues[:-1]], 0) > 0
    return {"step": _effective_share(log_ratios[0]), "window": _effective_share(log_ratios.sum(0, where=in_episode))}


def _effective_share(log_weights: np.ndarray) -> float | None:
    known = log_weights[~np.isnan(log_weights)]
    return effective_sample_size(np.exp(known - known.max())) / len(known) if len(known) else None
