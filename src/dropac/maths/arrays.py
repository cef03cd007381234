"""What lets one function serve NumPy and JAX."""

import importlib
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a JAX array."""


def namespace(array: Array) -> Any:
    return np if type(array) is np.ndarray else array.__array_namespace__()


def maximum(setting: Array | float, floor: float) -> Array:
    """For a setting, which is a number except in a population."""
    return max(setting, floor) if isinstance(setting, float) else namespace(setting).maximum(setting, floor)


def special(array: Array) -> Any:
    """SciPy's special functions for this kind of array, imported late because acting needs none."""
    return importlib.import_module("scipy.special" if namespace(array) is np else "jax.scipy.special")
