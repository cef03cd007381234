"""Theorems A.1 and D.1, through dropac's own recursion and policy rule."""

import numpy as np
import pytest
from paper_theory import Estimation, enumerated_moments, gap_bound, optimality_gaps, recursive_variance

from dropac.envs.exact import TabularMDP
from dropac.learner.actors import energy_target

GAMMA, BETA, ROUNDS = 0.9, 0.1, (256, 1024, 4096)


@pytest.mark.parametrize("seed", range(5))
def test_only_the_corrected_variance_matches_enumeration_off_policy(seed):
    problem = Estimation.random(seed)
    mean, variance = enumerated_moments(problem)
    assert mean == pytest.approx(problem.mdp.expected_return(problem.policy, problem.gamma, problem.horizon))
    assert recursive_variance(problem) == pytest.approx(variance, rel=1e-10)
    assert recursive_variance(problem, power=4) > 1.05 * variance


def test_the_printed_variance_is_right_on_policy():
    problem = Estimation.random(0)
    problem = problem._replace(behaviour=problem.policy)
    assert recursive_variance(problem, power=4) == pytest.approx(enumerated_moments(problem)[1], rel=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_the_optimality_gap_falls_as_one_over_the_root_of_the_rounds(seed):
    mdp = TabularMDP.random(seed)
    runs = [optimality_gaps(mdp, GAMMA, BETA, rounds) for rounds in ROUNDS]
    means = [gaps.mean() for gaps in runs]
    assert np.polyfit(np.log(ROUNDS), np.log(means), 1)[0] == pytest.approx(-0.5, abs=0.1)
    assert 0 <= runs[-1][-1] + 1e-12 < 0.02 * runs[-1][0]
    assert all(mean <= gap_bound(mdp, GAMMA, BETA, rounds) for mean, rounds in zip(means, ROUNDS, strict=True))


def test_the_bound_binds_once_it_is_below_the_first_gap():
    mdp, gamma, beta, rounds = TabularMDP.random(0), 0.1, 1.0, 4096
    gaps, bound = optimality_gaps(mdp, gamma, beta, rounds), gap_bound(mdp, gamma, beta, rounds)
    assert gaps.mean() <= bound < gaps[0] / 2


def test_nothing_is_learned_with_the_minus_sign_of_c_3():
    gaps = optimality_gaps(TabularMDP.random(0), GAMMA, BETA, 1024, lambda f, q, k: energy_target(-f, q, k))
    assert gaps.min() > 0.95 * gaps[0]
