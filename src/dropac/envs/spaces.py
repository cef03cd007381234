"""From Gymnasium's spaces to dropac's own description of them, which needs no Gymnasium to read."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from dropac.errors import InputError
from dropac.inference.actions import Actions, BoxActions, Choices, Combinations
from dropac.inference.observations import ObservationLayout, Part
from dropac.inference.spaces import Spaces

_SMALLEST_IMAGE_SIDE = 28
_MOST_CATEGORIES = 100_000
_MOST_CHOICES = 10_000


def describe(observation_space: spaces.Space, action_space: spaces.Space) -> Spaces:
    layout = ObservationLayout(tuple(_parts(observation_space, ())))
    if layout.size == 0:
        raise InputError("The observation space is empty. Give the environment at least one feature.")
    return Spaces(layout, _actions(action_space))


def _parts(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _parts(child, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if sum(counts) > _MOST_CATEGORIES:
            raise InputError(
                f"{space} has more than {_MOST_CATEGORIES:,} values to one-hot encode. Use a Box of features."
            )
        ranges = tuple(zip(np.ravel(space.start).tolist(), counts, strict=True))
        yield Part(path, tuple(space.shape or ()), ranges)
    elif isinstance(space, spaces.Box) and _is_image(space):
        raise InputError(
            f"Image observations (here of shape {space.shape}) are not supported. Give the agent a vector "
            "of features; if these are not pixels, wrap the environment in FlattenObservation."
        )
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Part(path, space.shape, precise=not np.can_cast(space.dtype, np.float32))
    else:
        raise InputError(
            f"The observation space {space} is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )


def _is_image(space: spaces.Box) -> bool:
    holds_pixels = space.dtype == np.uint8 and len(space.shape) >= 2 and (space.high == 255).all()
    return bool(holds_pixels) or sum(side >= _SMALLEST_IMAGE_SIDE for side in space.shape) >= 2


def _actions(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete) and space.n <= _MOST_CHOICES:
        return Choices(range(int(space.start), int(space.start + space.n)))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), space.dtype)
    if isinstance(space, spaces.MultiDiscrete):
        return _combinations(space)
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"The action space {space} is not supported. Use a Box, or Discrete, MultiDiscrete or MultiBinary with up "
            f"to {_MOST_CHOICES:,} choices."
        )
    if not space.is_bounded() or max(np.abs(space.low).max(), np.abs(space.high).max()).item() > 1e30:
        raise InputError(
            f"The action space {space} has infinite bounds. Give it finite ones, for example with "
            "env.action_space = gymnasium.spaces.Box(low, high)."
        )
    return BoxActions(space.low.copy(), space.high.copy())


def _combinations(space: spaces.MultiDiscrete) -> Combinations:
    counts = space.nvec.ravel().tolist()
    if math.prod(counts) > _MOST_CHOICES:
        raise InputError(
            f"The action's {len(counts):,} parts have more than {_MOST_CHOICES:,} combinations, and each is one choice "
            "for the policy. Use fewer parts or values, or a Box of integers if the values are amounts."
        )
    table = np.array(list(itertools.product(*map(range, counts)))).reshape(-1, *space.shape) + space.start
    return Combinations(table.astype(space.dtype))
