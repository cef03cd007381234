"""What a target makes of windows, [window, windows, width]. Figures are for the first row, whose trace is longest."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.diagnostics.variants import Variant
from dropac.learner.learner import Learner
from dropac.learner.state import LearnerState, RunningStats
from dropac.learner.terms import target_terms
from dropac.maths.arrays import Array
from dropac.maths.recursion import trace_lengths
from dropac.runs.checkpoint import Snapshot


class TargetProbe:
    """A target with its critic and models frozen."""

    def __init__(self, variant: Variant, noise: np.ndarray) -> None:
        """`noise` is [2, window, windows, actions], standard normal. Targets that share it differ by less chance."""
        self.learner, self.state, self.scales = variant.learner, variant.models.state, variant.models.scales
        self.window = self.learner.config.window
        self.noise = noise[:, : self.window].reshape(2, -1, noise.shape[-1])

    def returns(self, windows: np.ndarray) -> np.ndarray:
        """In the reward's units."""
        return self._first_rows(windows, self.scales)[0] * float(self.scales.reward_scale)

    def trace_length(self, windows: np.ndarray) -> float:
        return float(self._first_rows(windows, self.scales)[1].mean())

    def noise_gain(self, windows: np.ndarray) -> float:
        """Σ (∂G / ∂r_t)². The built-in targets are linear in the rewards, so a difference gives it exactly."""
        base, nudge, gain = self.returns(windows), float(self.scales.reward_scale), 0.0
        for step in range(self.window):
            nudged = windows.copy()
            nudged[step, :, self.learner.layout.columns.reward] += nudge
            gain += float(np.mean(((self.returns(nudged) - base) / nudge) ** 2))
        return gain

    def eta(self, windows: np.ndarray) -> float | None:
        """None if the target is the same whatever η is."""
        denoised, raw = (self._first_rows(windows, self.scales._replace(eta=np.float32(eta))) for eta in (0, 1))
        return None if np.array_equal(denoised, raw) else float(self.scales.eta)

    def _first_rows(self, windows: np.ndarray, scales: RunningStats) -> np.ndarray:
        rows = windows[: self.window].reshape(-1, windows.shape[-1])
        return np.array(_returns_and_lengths(self.learner, self.state, scales, rows, self.noise), float)


@partial(jax.jit, static_argnums=0)
def _returns_and_lengths(
    learner: Learner, state: LearnerState, scales: RunningStats, rows: Array, noise: Array
) -> Array:
    terms = target_terms(learner, state, scales, learner.batch(rows, scales), noise)
    returns, trace = learner.target.compute(terms, learner.config)
    return jnp.stack([returns[0], (jnp.ones_like(returns) if trace is None else trace_lengths(trace))[0]])


def effective_sample_sizes(loop: Snapshot, windows: np.ndarray) -> dict[str, float | None]:
    """Of the uncapped ratios π/μ. Steps past an episode's end count 1, and windows with an unknown μ are left out."""
    batch = loop.learner.batch(windows, loop.stats)
    head, rows = loop.learner.policy_head(loop.state, batch.observation), batch.raw
    log_ratios = loop.learner.distribution.log_prob(head.astype(float), rows.action) - rows.log_mu
    log_ratios[rows.log_mu == UNKNOWN_LOG_MU] = np.nan
    in_episode = np.cumprod([np.ones(windows.shape[1]), *rows.continues[:-1]], 0) > 0
    return {"step": _effective_share(log_ratios[0]), "window": _effective_share(log_ratios.sum(0, where=in_episode))}


def _effective_share(log_weights: np.ndarray) -> float | None:
    """(Σw)² / (n Σw²)"""
    known = log_weights[~np.isnan(log_weights)]
    return float(np.exp(2 * logsumexp(known) - logsumexp(2 * known)) / len(known)) if len(known) else None
