"""A critic's output z can stand for the value sinh(s z) / s, where s is the stretch.

Small values then keep their precision beside very large ones, such as the value just before a large fine.
"""

from dropac.maths.arrays import Array, namespace

_LARGEST_EXPONENT = 30.0


def stretched(output: Array, stretch: Array) -> Array:
    """Returns the value that a critic's output stands for. With a stretch of 0, that is the output itself."""
    xp = namespace(output)
    nonzero = stretch + (stretch == 0)
    exponent = xp.clip(nonzero * output, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return xp.where(stretch > 0, xp.sinh(exponent) / nonzero, output)[()]


def slope_at(value: Array, stretch: Array) -> Array:
    """Returns how fast the value changes with the output."""
    return namespace(value).sqrt(1 + (stretch * value) ** 2)
