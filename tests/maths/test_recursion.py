import numpy as np
import pytest

from dropac.maths.distributions import Categorical, ClippedGaussian, SquashedGaussian
from dropac.maths.moments import Moments
from dropac.maths.recursion import doubly_robust_returns, trace_coefficient, trace_lengths


def test_recursion_on_literal_numbers():
    returns = doubly_robust_returns(
        reward=np.array([1.0, 2.0, 3.0]),
        discount=np.array([0.5, 0.5, 0.5]),
        next_value=np.array([10.0, 20.0, 30.0]),
        next_q=np.array([12.0, 16.0, 99.0]),
        trace=np.array([0.5, 1.0, 99.0]),
    )
    # 3 + 15; 2 + (20 + (18 − 16)) / 2; 1 + (10 + (13 − 12) / 2) / 2
    assert returns.tolist() == [6.25, 13.0, 18.0]


def test_termination_and_a_cut_trace_hide_later_rows():
    rest = {"reward": np.array([1.0, 1e6]), "next_value": np.array([10.0, 1e6]), "next_q": np.array([7.0, 0.0])}
    assert doubly_robust_returns(discount=np.array([0.0, 0.9]), trace=np.ones(2), **rest)[0] == 1
    assert doubly_robust_returns(discount=np.array([0.9, 0.9]), trace=np.zeros(2), **rest)[0] == 10


def test_trace_coefficient_and_length():
    ratios = np.log([16.0, 1 / 16])
    assert trace_coefficient(ratios, 0.8, 0.25, 1.0) == pytest.approx([0.8, 0.4])
    assert trace_coefficient(ratios, 1.0, 1.0, np.inf) == pytest.approx([16, 1 / 16])
    assert trace_lengths(np.array([0.5, 1.0, 1.0])).tolist() == [2, 2, 1]


@pytest.mark.parametrize("right_model", [True, False])
@pytest.mark.parametrize("right_ratios", [True, False])
def test_unbiased_unless_model_and_ratios_are_both_wrong(right_model, right_ratios):
    """Every path of a three-step tabular MDP is enumerated, so the expectation is exact."""
    rng, (states, actions, horizon, gamma) = np.random.default_rng(0), (3, 2, 3, 0.9)
    moves = rng.dirichlet(np.ones(states), (states, actions))
    rewards = rng.normal(size=(states, actions))
    pi, mu, wrong_mu = rng.dirichlet(np.full(actions, 3.0), (3, states))
    q = np.zeros((horizon + 1, states, actions))
    for t in reversed(range(horizon)):
        q[t] = rewards + gamma * moves @ (pi * q[t + 1]).sum(1)
    model = q if right_model else q + rng.normal(size=q.shape)

    paths = np.indices((states, actions) * horizon).reshape(horizon, 2, -1)
    s, a, t = paths[:, 0], paths[:, 1], np.arange(horizon)[:, None]
    chance = (moves[s[:-1], a[:-1], s[1:]] * mu[s[1:], a[1:]]).prod(0)
    next_s, next_a = np.roll(s, -1, 0), np.roll(a, -1, 0)
    log_ratio = np.log(pi / (mu if right_ratios else wrong_mu))[next_s, next_a]
    returns = doubly_robust_returns(
        rewards[s, a],
        np.broadcast_to(gamma * (t < horizon - 1), s.shape),
        (pi * model).sum(-1)[t + 1, next_s],
        model[t + 1, next_s, next_a],
        trace_coefficient(log_ratio, 1.0, 1.0, np.inf),
    )
    expected = np.zeros((states, actions))
    np.add.at(expected, (s[0], a[0]), chance * returns[0])
    bias = np.abs(expected - q[0]).max()
    assert bias < 1e-12 if right_model or right_ratios else bias > 0.01


def test_densities_sum_to_one_with_the_mass_on_the_bounds():
    grid = np.linspace(-1, 1, 200_001)[1:-1, None]
    squashed, clipped = SquashedGaussian(), ClippedGaussian(0.5)
    density = np.exp(squashed.log_prob(np.array([0.4, -0.5]), squashed.to_latent(grid)))
    assert density.sum() * 1e-5 == pytest.approx(1, abs=1e-3)
    head = np.array([1.0])
    inside, bounds = np.exp(clipped.log_prob(head, grid)), np.exp(clipped.log_prob(head, np.array([[-1.0], [1.0]])))
    assert inside.sum() * 1e-5 + bounds.sum() == pytest.approx(1, abs=1e-3)
    drawn = clipped.draw(np.ones((20_000, 1)), np.random.default_rng(0))
    assert (drawn == 1).mean() == pytest.approx(bounds[1], abs=0.01)


def test_categorical_draws_follow_its_probabilities():
    drawn = Categorical().draw(np.log([[0.1, 0.6, 0.3]]).repeat(20_000, 0), np.random.default_rng(0))
    assert drawn.mean(0) == pytest.approx([0.1, 0.6, 0.3], abs=0.01)


def test_gaussian_kl_matches_sampling():
    gaussian, head, other = SquashedGaussian(), np.array([0.3, -0.5]), np.array([-0.2, 0.1])
    latent = gaussian.sample(head, np.random.default_rng(0).normal(size=(200_000, 1)))
    sampled = (gaussian.log_prob(head, latent) - gaussian.log_prob(other, latent)).mean()
    assert gaussian.kl(head, other) == pytest.approx(sampled, abs=0.005)


def test_running_moments_match_the_whole():
    values = np.random.default_rng(0).normal(1000, 2, (100, 3))
    moments = Moments.empty(3).merged(Moments.of(values[:7])).merged(Moments.of(values[7:]))
    assert moments.mean == pytest.approx(values.mean(0))
    assert moments.variance == pytest.approx(values.var(0))
