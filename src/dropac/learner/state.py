"""All that an update changes, and the gradient and Polyak steps that change it."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dropac.errors import InputError
from dropac.inference.network import Encoder
from dropac.maths.arrays import Array, namespace

_ADAM = optax.scale_by_adam()


class TrainState(NamedTuple):
    """Parameters under training."""

    params: Any
    target_params: Any
    """Their Polyak average, the target network; None where nothing reads one."""
    adam: optax.ScaleByAdamState

    @classmethod
    def initial(cls, params: Any, with_target: bool) -> "TrainState":
        # In NumPy: each JAX operation outside the update would be a compilation of its own at start-up.
        first, second = (jax.tree.map(np.zeros_like, params) for _ in range(2))
        average = jax.tree.map(np.copy, params) if with_target else None
        return cls(params, average, optax.ScaleByAdamState(np.zeros((), np.int32), first, second))

    def apply_gradients(self, gradient: Any, learning_rate: Array) -> "TrainState":
        direction, adam = _ADAM.update(gradient, self.adam)
        params = jax.tree.map(lambda value, step: value - learning_rate * step, self.params, direction)
        return TrainState(params, self.target_params, adam)  # type: ignore[arg-type]

    def decay(self, share: Array) -> "TrainState":
        """Shrinks every weight matrix by this share. Biases are left alone."""
        return self._replace(params=jax.tree.map(lambda x: x * (1 - share) if x.ndim == 2 else x, self.params))

    def soft_update(self, tau: Array) -> "TrainState":
        if self.target_params is None:
            return self
        return self._replace(target_params=optax.incremental_update(self.params, self.target_params, tau))


class LearnerState(NamedTuple):
    actor: TrainState
    critics: TrainState
    log_alpha: TrainState | None
    reward_model: TrainState | None
    value_model: TrainState | None


class RunningStats(NamedTuple):
    """What the data so far says about units and noise. It holds still during a block of updates."""

    encoder: Encoder
    reward_mean: Array
    reward_spread: Array
    reward_scale: Array
    """Critics work in units of this much reward."""
    eta: Array
    reward_decay: Array = 0.0


def alpha_of(state: LearnerState) -> Array:
    """The entropy weight, or 0 for a policy with none."""
    return 0.0 if state.log_alpha is None else namespace(state.log_alpha.params).exp(state.log_alpha.params)


def state_to_tree(state: LearnerState) -> dict[str, np.ndarray]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def state_from_tree(like: LearnerState, tree: dict[str, np.ndarray]) -> LearnerState:
    """A model that `tree` lacks keeps its values from `like`, so a loaded policy can change its target."""
    expected = state_to_tree(like)
    for name in expected.keys() | tree.keys():
        optional = name.startswith(("reward_model", "value_model")) and (name in tree) != (name in expected)
        if not optional and (name not in tree or name not in expected or tree[name].shape != expected[name].shape):
            raise InputError(f"These settings change the saved networks ({name}). Keep their sizes as they were.")
    return jax.tree.map_with_path(lambda path, leaf: tree.get(_name(path), leaf), like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
