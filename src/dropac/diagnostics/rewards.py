"""The reward model's error, what it can do to Q, and noise redrawn around it."""

from collections.abc import Iterator

import numpy as np

from dropac.data.replay import Replay
from dropac.diagnostics.fitting import replay_of
from dropac.diagnostics.results import RewardModelFigures
from dropac.diagnostics.sampling import errors, variance
from dropac.diagnostics.simulator import Continuations
from dropac.diagnostics.variants import Variant
from dropac.learner.denoising import noise_variance


def reward_model_figures(variant: Variant, continuations: Continuations | None) -> RewardModelFigures:
    """With no simulator, the rule for η splits the held-out error into noise and misfit."""
    eta, gamma = float(variant.models.scales.eta), variant.learner.config.gamma
    squared_error, noise = _squared_error_and_noise(variant)
    if continuations is None:
        return RewardModelFigures(eta, squared_error**0.5, noise**0.5, (squared_error - noise) ** 0.5, None, None)
    layout, clean = variant.learner.layout, continuations.clean_reward
    rows = continuations.rows[0].reshape(-1, layout.width)
    observed, predicted, clean = map(
        continuations.by_draw, (layout.unpack(rows).reward, variant.predicted_reward(rows), clean)
    )
    misfit = predicted - clean
    largest = float(np.abs(misfit.mean(0)).max())
    return RewardModelFigures(
        eta=eta,
        held_out_rmse=float(np.sqrt(np.mean((predicted - observed) ** 2))),
        noise_std=float(np.sqrt(variance(observed).mean())),
        misfit_rms=errors(misfit, np.zeros_like(misfit[:1])).rms_bias,
        largest_misfit=largest,
        q_bound=(1 - eta) * largest / (1 - gamma) if gamma < 1 else None,
    )


def redrawn_noise(variant: Variant, rows: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[Replay]:
    """Copies of `rows` in which the noise's share of each residual takes a random sign: a wild bootstrap."""
    layout, (squared_error, noise) = variant.learner.layout, _squared_error_and_noise(variant)
    residuals = layout.unpack(rows).reward - variant.predicted_reward(rows)
    share = (noise / squared_error) ** 0.5 if squared_error else 0.0
    for _ in range(count):
        replay = replay_of(layout, rows)
        replay.rows[:, layout.columns.reward] -= 2 * share * residuals * rng.integers(2, size=len(rows))
        yield replay


def _squared_error_and_noise(variant: Variant) -> tuple[float, float]:
    rewards, residuals = variant.models.scored
    return float(np.mean(residuals**2)), noise_variance(rewards, residuals)
