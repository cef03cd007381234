import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from probes import TINY, Probe
from rigs import Doors
from scipy.stats import truncnorm

import dropac


def test_a_controller_that_explores_by_itself_gets_no_propensities(cli):
    rng = np.random.default_rng(0)
    assert dropac.collect(lambda _: rng.integers(2), Probe(action_space=Discrete(2))).log_propensities is None
    result = json.loads(cli("collect rigs:damper --env Pendulum-v1 --episodes 1 --out log.csv --json"))
    log = dropac.read_log("log.csv")
    assert not result["propensities"] and log.log_propensities is None
    assert log.actions[:, 0] == pytest.approx(-0.2 * log.values[:, 2], abs=1e-6)
    assert "has no 'dumper'" in cli.error("collect rigs:dumper --env Pendulum-v1 --out other.csv")
    assert not Path("other.csv").exists()


def test_noise_around_a_continuous_controller_has_its_true_density():
    log = dropac.collect(lambda _: [9.0], Probe(action_space=Box(0, 10, (1,)), length=200), explore=0.4)
    truth = truncnorm(-4.5, 0.5, 9, 2)
    assert log.log_propensities == pytest.approx(truth.logpdf(log.actions[:, 0]), abs=1e-5)
    assert (log.actions.mean(), log.actions.std()) == pytest.approx((truth.mean(), truth.std()), abs=0.1)


class Alternating:
    """Takes doors 0 and 1 in turn, which only its state tells."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        assert action_masks[2] == observation
        return (state or 0) % 2, (state or 0) + 1


def test_a_controllers_propensities_are_over_the_open_actions():
    log = dropac.collect(Alternating(), Doors, episodes=500, explore=0.3)
    n_open = 2 + log.values[:, 0]
    follows = log.actions == log.steps % 2
    assert (log.available.sum(1) == n_open).all()
    assert np.exp(log.log_propensities) == pytest.approx(0.7 * follows + 0.3 / n_open)
    assert follows.mean() == pytest.approx((0.7 + 0.3 / n_open).mean(), abs=0.03)
    with pytest.raises(dropac.DropacError, match="chose a closed action"):
        dropac.collect(lambda _: 2, Doors)


def test_uniform_and_a_policy_keep_to_the_masks_and_the_file_keeps_them(tmp_path):
    uniform = dropac.collect("uniform", Doors, episodes=20)
    assert np.exp(-uniform.log_propensities) == pytest.approx(2 + uniform.values[:, 0])
    log = dropac.collect(dropac.EnergyAC(Doors, **TINY), Doors, episodes=300, explore=0.2)
    # The inverse of a true propensity averages the number of open actions.
    assert np.exp(-log.log_propensities).mean() == pytest.approx(log.available.sum(1).mean(), rel=0.05)
    dropac.write_log(log, tmp_path / "log.csv")
    assert (dropac.read_log(tmp_path / "log.csv").available == log.available).all()


def test_a_policy_with_a_history_remembers_the_actions_that_were_really_taken():
    policy = dropac.SAC("Pendulum-v1", history=3, **TINY).policy
    log = dropac.collect(policy, "Pendulum-v1", episodes=2, explore=0.5)
    inputs = policy.history.along(log.values, log.actions / 2, log.steps)
    expected = 0.5 * np.exp(policy.log_prob(inputs, log.actions)) + 0.5 / 4
    assert np.exp(log.log_propensities) == pytest.approx(expected, rel=1e-4)
