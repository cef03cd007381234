"""How much work a diagnosis does. It is counted in steps and never in seconds, so that a seed repeats it."""

from typing import NamedTuple


class Budget(NamedTuple):
    states: int = 24
    continuations: int = 64
    """Windows drawn from each state-action pair."""
    rollout_steps: int = 150_000
    """For the reference, over all pairs."""
    refits: int = 4
    refit_rows: int = 4000
    refit_updates: int = 384
    model_updates: int = 1600

    @classmethod
    def of(cls, effort: float) -> "Budget":
        """The number of states stays, so that more effort sharpens the figures at each of them."""
        least = cls(cls().states, 8, 1, 2, 256, 32, 64)
        scaled = cls(*(max(round(usual * effort), floor) for usual, floor in zip(cls(), least, strict=True)))
        if effort <= 1:
            return scaled
        # Longer refits would be another experiment, and not a sharper one.
        return scaled._replace(states=cls().states, refit_rows=cls().refit_rows, refit_updates=cls().refit_updates)
