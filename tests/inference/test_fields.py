"""Wherever a log, an environment and a policy meet, columns are matched by name and keep their values."""

from collections import namedtuple

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces
from probes import TINY, Probe

import dropac
from dropac.data.logs.rows import policy_values
from dropac.inference.encoder import Encoder
from dropac.inference.fields import Column, order_by_element

SMALL = {name: value for name, value in TINY.items() if name != "learning_starts"}
UNIT = spaces.Box(-1, 1, (1,))


def log_of(rows=40, **columns):
    rng = np.random.default_rng(100)
    steps = {"action": rng.uniform(-1, 1, rows), "reward": rng.normal(size=rows), "action_prob": np.full(rows, 0.5)}
    return dropac.read_log(steps | columns, obs=list(columns), one_step=True)


def with_random_weights(policy):
    policy.actor[-1].weight[:] = np.random.default_rng(0).normal(0, 1, policy.actor[-1].weight.shape)
    return policy


@pytest.fixture(scope="module")
def customers():
    log = log_of(age=np.arange(40.0), region=["north", "south"] * 20, spend=np.arange(40.0) % 7)
    return with_random_weights(dropac.TD3.from_log(log, **SMALL).policy)


@pytest.mark.parametrize(
    ("given", "wanted", "order"),
    [
        (["vel_0", "pos_1", "pos_0"], ["pos_0", "pos_1", "vel_0"], [2, 1, 0]),
        (["vel", "extra", "pos_2", "pos_1"], ["pos_0", "pos_1", "vel_0"], [3, 2, 0]),
        (["obs_10", "obs_9"], ["0", "1"], [1, 0]),
        (["height", "age"], ["0", "1"], [0, 1]),
        (["obs_1", "obs_0"], ["pos_0", "vel_0"], [1, 0]),
        (["speed", "place"], ["pos_0", "vel_0"], None),
        (["obs_0", "obs_1", "obs_2"], ["0", "1"], None),
        (["pos_0", "vel_0", "vel_1"], ["pos_0", "pos_1", "vel_0"], None),
    ],
)
def test_elements_are_matched_by_their_arrays_names(given, wanted, order):
    assert order_by_element(given, wanted) == order


def test_every_form_of_a_row_gives_the_same_action(customers):
    row = {"Spend": 3.0, "id": 7, "region": "south", "age": 20.0}
    forms = [
        pd.DataFrame([row]),
        pd.DataFrame([row]).iloc[0],
        pl.DataFrame([row]),
        pl.DataFrame([row]).to_arrow(),
        pd.DataFrame([row]).to_records()[0],
        namedtuple("Row", row)(**row),
        [20.0, "south", 3.0],
        np.array([20.0, 0, 1, 3.0]),
    ]
    expected = customers.predict(row)[0]
    assert customers.predict(row | {"region": "north"})[0] != pytest.approx(expected)
    for form in forms:
        assert customers.predict(form)[0].ravel() == pytest.approx(expected)


def test_a_missing_column_is_refused_and_an_unknown_category_named(customers):
    with pytest.raises(dropac.DropacError, match="'spend', which is missing"):
        customers.predict(pd.Series({"age": 20.0, "region": "south", "cost": 3.0}))
    with pytest.warns(UserWarning, match="never saw 'west' in column 'region'"):
        unknown = customers.predict({"age": 20.0, "region": "west", "spend": 3.0})[0]
    with pytest.raises(dropac.DropacError, match="is nan"):
        customers.predict(np.array([20.0, np.nan, 0, 3.0]))
    assert unknown == pytest.approx(customers.predict(np.array([20.0, 0, 0, 3.0]))[0])


def test_a_log_reaches_a_dict_policy_by_name():
    space = spaces.Dict([("vel", UNIT), ("gear", spaces.Discrete(3, start=1)), ("pos", spaces.Box(-1, 1, (2,)))])
    policy = dropac.TD3(Probe(observation_space=space), **TINY).policy
    columns = {"obs_pos_0": [0.5] * 40, "obs_pos_1": [0.25] * 40, "obs_gear": [3] * 40, "obs_vel_0": [-1.0] * 40}
    assert policy_values(log_of(**columns), policy.spaces.observations)[0].tolist() == [-1, 2, 0.5, 0.25]
    with pytest.raises(dropac.DropacError, match="obs_speed"):
        policy_values(log_of(obs_speed=columns.pop("obs_vel_0"), **columns), policy.spaces.observations)


@pytest.mark.parametrize("env_is_named", [False, True])
def test_a_policy_from_a_log_reads_a_dict_environment_by_name(env_is_named):
    shown = {"vel": np.float32([0.25]), "pos": np.float32([-0.5, 0.75])}
    space = spaces.Dict([("vel", UNIT), ("pos", spaces.Box(-1, 1, (2,)))])
    other, env = (Probe(observe=lambda env: shown, observation_space=space, length=1) for _ in range(2))
    rng = np.random.default_rng(0)
    log = log_of(**{name: rng.normal(size=40) for name in ("obs_pos_0", "obs_pos_1", "obs_vel_0")})
    agent = dropac.TD3.from_log(log, env=other if env_is_named else None, eval_env=env, **SMALL)
    expected = with_random_weights(agent.policy).predict({"pos_0": -0.5, "pos_1": 0.75, "vel_0": 0.25})[0]
    agent.evaluate(1)
    assert env.actions[-1] == pytest.approx(expected)
    assert agent.predict(shown)[0] == pytest.approx(expected)


def test_a_policy_from_a_log_of_tuples_takes_such_a_tuple():
    log = log_of(obs_0_0=np.arange(40.0), obs_0_1=np.arange(40.0) % 3, obs_1=np.arange(40.0) % 5)
    policy = with_random_weights(dropac.TD3.from_log(log, **SMALL).policy)
    assert policy.predict((np.array([9.0, 1.0]), 4))[0] == pytest.approx(policy.predict([9.0, 1.0, 4.0])[0])
    batch = (np.array([[9.0, 1.0], [2.0, 0.0]]), np.array([4, 1]))
    assert policy.predict(batch)[0] == pytest.approx(policy.predict([[9.0, 1.0, 4.0], [2.0, 0.0, 1.0]])[0])


@pytest.mark.parametrize("source", ["environment", "log"])
def test_a_large_offset_changes_nothing(source, tmp_path):
    def trained(offset):
        if source == "log":
            return dropac.TD3.from_log(log_of(time=offset + np.arange(40.0) / 8), **SMALL).learn(64)
        space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        env = Probe(lambda env: env.action[0], lambda env: np.array([offset + env.age]), observation_space=space)
        return dropac.TD3(env, **TINY).learn(120)

    grid = np.arange(5.0)[:, None]
    expected = trained(0.0).predict(grid)[0]
    policy = dropac.load(trained(1e9).save(tmp_path / "policy"))
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(policy.predict(1e9 + grid)[0], expected, atol=1e-4)
    model = onnxruntime.InferenceSession(dropac.export_onnx(policy, tmp_path / "policy.onnx"))
    np.testing.assert_allclose(model.run(None, {"observation": 1e9 + grid})[0], expected, atol=1e-4)


def test_onnx_takes_a_logs_features(customers, tmp_path):
    features = np.float32([[20, 0, 1, 3], [5, 1, 0, 6]])
    model = onnxruntime.InferenceSession(dropac.export_onnx(customers, tmp_path / "policy.onnx"))
    np.testing.assert_allclose(model.run(None, {"observation": features})[0], customers.predict(features)[0], atol=1e-5)


def test_moments_of_categories_are_those_of_their_one_hot_features():
    encoder, values = Encoder.identity([3, 0]), np.float32([[0, 5], [2, 7], [2, 1], [-1, 3]])
    features = encoder.one_hot(values)
    assert features.tolist() == [[1, 0, 0, 5], [0, 0, 1, 7], [0, 0, 1, 1], [0, 0, 0, 3]]
    assert encoder.moments(values).mean == pytest.approx(features.mean(0))
    assert encoder.moments(values).variance == pytest.approx(features.var(0))


def test_actions_in_other_units_are_refused():
    log = dropac.read_log(
        {"obs": np.zeros((9, 3)), "action": np.linspace(0.5, 90, 9), "reward": [0] * 9}, one_step=True
    )
    with pytest.raises(dropac.DropacError, match="89% of the log's actions lie outside"):
        dropac.TD3.from_log(log, env="Pendulum-v1")


def test_collect_gives_only_exploration_the_actions_beyond_a_policys_range():
    log = log_of(obs_0=np.arange(40.0), obs_1=np.arange(40.0), obs_2=np.arange(40.0))
    recorded = dropac.collect(dropac.TD3.from_log(log, **SMALL), "Pendulum-v1", episodes=1, explore=0.5)
    beyond = np.abs(recorded.actions[:, 0]) > 1
    assert beyond.sum() > 20
    assert np.exp(recorded.log_propensities[beyond]) == pytest.approx(0.5 / 4)


def test_a_category_is_found_however_its_number_is_spelled():
    assert Column("size", ("1.0", "2.5", "XL")).encode(np.array([1, 2.5, "xl", 3], object)).tolist() == [0, 1, 2, -1]
