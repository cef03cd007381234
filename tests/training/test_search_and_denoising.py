import numpy as np
import pytest
from probes import SMALL, TINY, Probe, same_weights, stored_rows

import dropac
from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.learner.denoising import noise_between_neighbours

WARMING = TINY | {"learning_starts": 2000}


def held_share(agent):
    return (stored_rows(agent).log_mu == UNKNOWN_LOG_MU).mean()


def test_held_actions_find_the_hilltop_and_claim_no_propensity():
    rows = stored_rows(dropac.SAC("MountainCarContinuous-v0", **WARMING).learn(2000))
    is_repeated = (rows.action[1:] == rows.action[:-1])[:, 0]
    assert rows.terminated.any() and is_repeated.mean() > 0.5
    assert (rows.log_mu[1:][is_repeated] == UNKNOWN_LOG_MU).all() and np.allclose(rows.log_mu[:200], -np.log(2))


@pytest.mark.parametrize(
    ("algo", "env", "options", "searches"),
    [
        ("EnergyAC", "MountainCar-v0", {}, True),
        ("EnergyAC", "CartPole-v1", {}, False),
        ("SAC", "Pendulum-v1", {}, False),
        ("SAC", "MountainCarContinuous-v0", {"reward_search": False}, False),
    ],
)
def test_the_search_runs_only_where_nothing_tells_states_apart(algo, env, options, searches):
    assert (held_share(getattr(dropac, algo)(env, **WARMING | options).learn(400)) > 0) == searches


@pytest.mark.parametrize("stop", [100, 1100])
def test_a_search_resumes_exactly(stop, tmp_path):
    dropac.SAC("MountainCarContinuous-v0", out=tmp_path, **TINY).learn(stop)
    whole = dropac.SAC("MountainCarContinuous-v0", **TINY).learn(1300)
    assert held_share(whole) > 0.2 and same_weights(dropac.resume(tmp_path).learn(1300 - stop), whole)


def eta_under_noise(slope, warm_up, steps):
    env = Probe(lambda env: slope * env.observation[0], lambda env: env.np_random.uniform(-1, 1, 3).astype("f4"))
    agent = dropac.SAC(env, noise="gaussian:1", **SMALL | {"learning_starts": warm_up})
    return agent.learn(warm_up + steps).denoising["eta"]


def test_rewards_are_kept_whole_until_the_model_predicts_something():
    assert eta_under_noise(0, 200, 1300) == 1 and eta_under_noise(1, 200, 1300) < 0.3


def test_a_faint_dense_reward_is_denoised_from_the_start():
    assert eta_under_noise(0.14, 5000, 500) < 0.5


def test_the_model_gets_its_turn_where_no_signal_shows():
    assert eta_under_noise(0, 10_000, 500) < 0.5


def test_neighbours_tell_a_sharp_reward_from_noise():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, (1024, 1))
    sharp = 1.0 * (np.abs(inputs[:, 0]) < 0.1)
    assert noise_between_neighbours(inputs, sharp) < 0.1 * sharp.var()
    assert noise_between_neighbours(inputs, rng.permutation(sharp)) > sharp.var()


def test_a_clean_narrow_reward_keeps_its_peak():
    env = Probe(lambda env: float(abs(env.action[0] + 0.4) < 0.04), length=1, ends=True)
    agent, actions = dropac.SAC(env, **SMALL).learn(4000), np.linspace(-1, 1, 201)[:, None]
    assert agent.denoising["eta"] == 1 and agent.q_value(np.zeros((201, 3)), actions).max() > 0.7


def test_discrete_actions_and_logs_are_denoised_too():
    log = dropac.collect("uniform", "Pendulum-v1", episodes=5, noise="gaussian:10")
    offline = dropac.TD3.from_log(log, holdout=0, hidden=(16, 16)).learn(1500)
    discrete = dropac.EnergyAC("CartPole-v1", noise="gaussian:3", **SMALL).learn(1500)
    assert offline.denoising["eta"] < 0.5 and discrete.denoising["eta"] < 0.5
