import numpy as np
import pytest

from dropac.maths.intervals import Bootstrap, bootstrap_interval, effective_sample_size, mean_interval


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.0, 2.0, 3.0], (-0.4841, 4.4841)),
        ([0.0, 5.0], (-29.2655, 34.2655)),
        ([1.0] * 10, (0.6915, 1)),
        ([0.0] * 10, (0, 0.3085)),
        ([1.0] * 9 + [0.0], (0.5550, 0.9975)),
        ([-200.0] * 10, (-200, -138.3006)),
    ],
)
def test_the_interval_of_a_mean(values, expected):
    assert mean_interval(values) == pytest.approx(expected, abs=1e-4)


def test_one_value_has_no_interval():
    assert mean_interval([1.0]) is None


def test_the_effective_sample_size():
    assert effective_sample_size(np.array([1e200, 1e200, 2e200])) == pytest.approx(16 / 6)
    assert effective_sample_size(np.zeros(3)) == 0


@pytest.mark.parametrize("units", [200, 20_000])
def test_the_bootstrap_of_a_mean_has_its_standard_error(units):
    values = np.random.default_rng(0).standard_normal(units)
    draws = Bootstrap(units, np.random.default_rng(1)).mean(values)
    assert draws[0] == pytest.approx(values.mean())
    assert np.ptp(bootstrap_interval(draws, units - 1)) == pytest.approx(3.92 / np.sqrt(units), rel=0.12)
