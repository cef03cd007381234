"""Lets one function work on both NumPy and JAX arrays."""

import importlib
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a JAX array."""


def namespace(array: Array) -> Any:
    """Returns `numpy` or `jax.numpy`."""
    return np if type(array) is np.ndarray else array.__array_namespace__()


def maximum(setting: Array | float, floor: float) -> Array:
    """Returns the larger of the two. A setting is a float, or in a population a traced array."""
    return max(setting, floor) if isinstance(setting, float) else namespace(setting).maximum(setting, floor)


def special(array: Array) -> Any:
    """Returns SciPy's special functions for this kind of array. They are imported late, as acting needs none."""
    return importlib.import_module("scipy.special" if namespace(array) is np else "jax.scipy.special")
