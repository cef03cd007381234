import gymnasium as gym
import numpy as np
import pytest
from probes import TINY, Probe, stored_rows

import dropac
from dropac.envs.noise import KINDS, Noise, with_noise


def rewards_under(noise, steps=20_000, seed=0, observe=None):
    env = with_noise(Probe(lambda env: 2.0, observe, length=np.inf), noise)
    env.reset(seed=seed)
    results = [env.step(np.zeros(1, np.float32)) for _ in range(steps)]
    assert {info["clean_reward"] for *_, info in results} == {2.0}
    return np.array([result[1] for result in results])


@pytest.mark.parametrize(
    ("noise", "mean", "std"),
    [
        ("gaussian:3", 2, 3),
        ("gaussian:0.5:-1", 1, 0.5),
        ("autocorrelated:1:0.5", 2, 1),
        ("uniform:1:0:6", 3, 3**0.5),
        ("sign-flip:0.25", 1, 3**0.5),
        ("dropout:0.5", 1, 1),
    ],
)
def test_moments(noise, mean, std):
    rewards = rewards_under(noise)
    assert (rewards.mean(), rewards.std()) == pytest.approx((mean, std), abs=0.06)


def test_shapes_of_noise():
    heavy, correlated = rewards_under("heavy-tailed:1") - 2, rewards_under("autocorrelated:1")
    assert (np.abs(heavy) > 4).mean() > 0.003 and heavy.std() == pytest.approx(1, abs=0.15)
    assert np.corrcoef(correlated[1:], correlated[:-1])[0, 1] == pytest.approx(0.9, abs=0.02)
    by_state = rewards_under("state-dependent:1", observe=lambda env: np.float32([(-1) ** env.steps * np.pi / 2, 0, 0]))
    assert (by_state[::2].std(), by_state[1::2].std()) == pytest.approx((0, 2), abs=0.06)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "late"])
def test_a_seed_fixes_the_noise_and_the_trajectory_is_untouched(kind):
    first, again, other = (rewards_under(f"{kind}:0.5", 50, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    plain, noisy = gym.make("Pendulum-v1"), with_noise(gym.make("Pendulum-v1"), f"{kind}:0.5")
    for env in (plain, noisy):
        env.reset(seed=0)
        env.step(np.ones(1))
    assert np.array_equal(plain.reset()[0], noisy.reset()[0])


def test_stacked_wrappers_draw_apart_and_keep_the_clean_reward():
    env = dropac.noise.GaussianNoise(dropac.noise.GaussianNoise(Probe(length=np.inf), 3), 4)
    env.reset(seed=0)
    results = [env.step(np.zeros(1, np.float32)) for _ in range(5000)]
    assert np.std([result[1] for result in results]) == pytest.approx(5, abs=0.2)
    assert results[-1][-1]["clean_reward"] == 1


def test_the_learner_sees_observed_rewards_only_and_both_are_reported():
    records = []
    agent = dropac.SAC(Probe(), noise="sign-flip:1", **TINY).learn(10, callback=records.append)
    assert set(stored_rows(agent).reward) == {-1}
    assert (records[0]["observed_return"], records[0]["clean_return"]) == (-5, 5)


@pytest.mark.parametrize("noise", ["gausian:1", "gaussian", "gaussian:x", "gaussian:-1", "dropout:2", "gaussian:nan"])
def test_bad_noise_is_refused(noise):
    with pytest.raises(dropac.DropacError, match="noise"):
        with_noise(Probe(), noise)


def test_a_noise_option_has_one_standard_spelling():
    assert Noise.parse(" Sign_Flip : 0.50") == Noise("sign-flip", (0.5,))
    assert str(Noise.parse("uniform:1.0:-2:2e0")) == "uniform:1:-2:2"
