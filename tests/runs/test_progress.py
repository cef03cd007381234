"""A run from a log: its clone, the constraint's own strength, and stopping by itself."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from probes import SMALL, TINY, TINY_FLAGS, Probe, same_weights, stored_rows

import dropac
from dropac.cli.main import main
from dropac.runs import progress

pytestmark = pytest.mark.filterwarnings("ignore:.*propensit")


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(progress, "_CHECK_EVERY", 64)
    monkeypatch.setattr("dropac.runs.run._SCORE_EVERY", 128)


def valve_log(spread, worth=1.0, episodes=300):
    """Episodes of ten steps. The controller opens a valve by 0.4 x, with noise of `spread(x)`, and more would pay."""
    rng, rows = np.random.default_rng(0), 10 * episodes
    x = rng.uniform(-1, 1, rows)
    opening = 0.4 * x + spread(x) * rng.uniform(-1, 1, rows)
    table = {"obs_x": x, "action_0": opening, "reward": worth * opening + x + 0.01 * rng.normal(size=rows)}
    log = dropac.read_log(table | {"terminated": np.arange(rows) % 10 == 9})
    return replace(log, action_bounds=(-np.ones(1), np.ones(1)))


def opening_at(policy, x):
    return policy.predict([x])[0].item()


@pytest.mark.parametrize("name", ["SAC", "TD3", "EnergyAC"])
def test_learning_starts_as_the_clone(name):
    agent = getattr(dropac, name).from_log(valve_log(lambda x: 0.1), seed=0, **SMALL)
    assert [opening_at(agent, x) for x in (-0.8, 0.8)] == pytest.approx([-0.32, 0.32], abs=0.03)


def test_a_discrete_rule_that_never_varies_is_kept():
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    table = {"obs_x": x, "action": np.where(x > 0, "up", "down"), "reward": x, "terminated": np.arange(2000) % 10 == 9}
    agent = dropac.EnergyAC.from_log(table, seed=0, **SMALL)
    for policy in (agent.policy, agent.learn().policy):
        assert policy.predict([[-0.5], [0.5]])[0].tolist() == ["down", "up"]


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_policy_moves_only_as_far_as_the_log_varies_in_that_state(name):
    log = valve_log(lambda x: np.where(x > 0, 0.3, 0.0))
    agent = getattr(dropac, name).from_log(log, gamma=0.5, seed=0, **SMALL).learn(2000)
    assert opening_at(agent, -0.5) == pytest.approx(-0.2, abs=0.03)
    assert 0.2 + 0.07 < opening_at(agent, 0.5) < 0.2 + 0.3


def test_it_stops_by_itself_and_resumes_to_the_same_end(tmp_path):
    log, options = valve_log(lambda x: 0.3), SMALL | {"gamma": 0.5, "seed": 0}
    whole = dropac.TD3.from_log(log, out=tmp_path / "whole", **options).learn()
    summary = json.loads((tmp_path / "whole/seed-0/summary.json").read_text())
    assert whole.num_timesteps < 5000 and summary["beats_clone"]
    departure = np.mean([opening_at(whole, x) - 0.4 * x for x in np.linspace(-1, 1, 21)])
    assert summary["gain"] == pytest.approx(2 * departure, rel=0.4)
    assert (tmp_path / "whole/seed-0/metrics.jsonl").read_text().count('"gain"') >= 4

    dropac.TD3.from_log(log, out=tmp_path / "parts", log_every=500, **options).learn(callback=lambda record: False)
    resumed = dropac.resume(tmp_path / "parts")
    assert 0 < resumed.num_timesteps < whole.num_timesteps
    assert resumed.learn().num_timesteps == whole.num_timesteps and same_weights(whole, resumed)
    assert whole.learn(64).num_timesteps == resumed.num_timesteps + 64


def test_the_clone_is_kept_where_the_critics_prefer_what_the_held_out_episodes_do_not(cli, monkeypatch):
    from dropac.runs.offline import split_episodes

    log, opposite = (valve_log(lambda x: 0.3, worth) for worth in (1, -1))
    is_judged = np.isin(np.arange(len(log)) // 10, split_episodes(log, 0.2)[1])
    dropac.write_log(replace(log, rewards=np.where(is_judged, opposite.rewards, log.rewards)), "log.parquet")
    assert "no gain over a clone" in cli(f"train --data log.parquet --gamma 0.5 --steps 2000 --out run {TINY_FLAGS}")
    last, best, clone = (dropac.load(f"run/seed-0/{name}.safetensors") for name in ("policy", "best", "clone"))
    assert opening_at(best, 0) == opening_at(clone, 0) < opening_at(last, 0) - 0.05
    summary = json.loads(Path("run/seed-0/summary.json").read_text())
    assert summary["gain"] < 0 and summary["observed_mean"] == summary["logged_mean"]

    # The actor's average needs this long to leave the clone clearly.
    monkeypatch.setattr(progress, "_CHECK_EVERY", 192)
    agent = dropac.SAC.from_log("log.parquet", gamma=0.5, seed=0, out="stopped", **SMALL)
    with pytest.warns(UserWarning, match="now that clone"):
        assert opening_at(agent, 0) == opening_at(agent.learn(), 0)
    for _ in range(2):
        summary = json.loads(Path("stopped/seed-0/summary.json").read_text())
        assert summary["stopped_by_itself"] and summary["gain_interval"][1] < 0
        main(["resume", "stopped"])
        assert "already finished" in cli.capsys.readouterr().err


def test_a_few_training_rows_never_favour_the_policy(cli):
    dropac.write_log(valve_log(lambda x: 0.3, episodes=90), "log.csv")
    line = f"train --data log.csv --holdout 0 --gamma 0.5 --steps 2000 --out run {TINY_FLAGS}"
    assert "No episode was held out" in cli(line)
    summary = json.loads(Path("run/seed-0/summary.json").read_text())
    assert summary["gain_interval"][0] > 0 and not summary["beats_clone"]


def test_an_action_that_never_varies_is_named():
    x = np.random.default_rng(0).normal(size=600)
    table = {"obs_x": x, "action_0": x[::-1], "action_1": np.full(600, 2.5), "reward": x}
    with pytest.warns(UserWarning, match="action in action_1 is the same in every row"):
        agent = dropac.TD3.from_log(table | {"terminated": np.arange(600) % 10 == 9}, **SMALL)
    assert agent.predict([0.0])[0][1] == 2.5


def test_a_controller_with_a_memory_is_noticed(recwarn):
    log = valve_log(lambda x: 0.3)
    dropac.TD3.from_log(log, **SMALL)
    integral = np.repeat(np.random.default_rng(1).uniform(-0.4, 0.4, log.n_episodes), 10)
    log = replace(log, actions=0.4 * log.values + integral[:, None])
    dropac.TD3.from_log(log, history=2, **SMALL)
    assert not [each for each in recwarn if "integral" in str(each.message)]
    with pytest.warns(UserWarning, match="integral"):
        dropac.TD3.from_log(log, **SMALL)


def test_with_an_environment_the_clone_is_scored_there(cli):
    cli("collect uniform --env Pendulum-v1 --episodes 3 --out log.csv")
    result = json.loads(cli(f"train --data log.csv --env Pendulum-v1 --steps 64 --out run --json {TINY_FLAGS}"))
    played = json.loads(cli("evaluate run/seed-0/clone.safetensors --episodes 10 --json"))
    assert result["runs"][0]["clone_mean"] == pytest.approx(played["mean"], rel=0.3)
    assert "gain" not in result["runs"][0]


def test_sacs_entropy_bonus_does_not_drown_a_reward_that_is_small_beside_its_noise():
    log = replace(valve_log(lambda x: 0.02), rewards=np.random.default_rng(0).normal(1, 10, 3000))
    agent = dropac.SAC.from_log(log, gamma=0.5, initial_alpha=1.0, eta=0, seed=0, **SMALL).learn(500)
    assert agent.q_value([0.0], [0.0]) == pytest.approx(2, abs=15)


def test_a_random_discrete_log_does_not_start_from_its_clone():
    rng = np.random.default_rng(0)
    table = {"obs_x": rng.uniform(0, 5, 1000), "action": rng.integers(5, size=1000), "reward": rng.normal(size=1000)}
    agent = dropac.EnergyAC.from_log(table | {"terminated": np.arange(1000) % 10 == 9}, seed=0, **SMALL)
    assert not agent.policy.actor[-1].weight.any()


def valve():
    """The plant of `valve_log`, with x = 0.5."""
    space = Box(-1, 1, (1,))
    return Probe(lambda env: float(env.action[0]), lambda env: np.float32([0.5]), 10, True, observation_space=space)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_online_actions_start_near_the_logs_policy_and_leave_it_as_that_pays(is_loaded, tmp_path):
    agent, env = dropac.SAC.from_log(valve_log(lambda x: 0.3), seed=0, **SMALL).learn(64), valve()
    learned = opening_at(agent, 0.5)
    if is_loaded:
        agent.save(tmp_path / "offline.safetensors")
        agent = dropac.SAC.load(tmp_path / "offline.safetensors", env)
    agent.learn(4000, env=None if is_loaded else env)
    assert np.abs(np.array(env.actions[:200]) - learned).max() < 0.051
    assert np.mean(env.actions[-200:]) > learned + 0.15


def test_a_run_that_went_online_resumes_with_the_logs_policy(tmp_path):
    log = dropac.collect("uniform", "Pendulum-v1", episodes=3)
    whole, parts = (dropac.SAC.from_log(log, seed=0, out=tmp_path / name, **TINY).learn(64) for name in "ab")
    whole.learn(700, env="Pendulum-v1")
    parts.learn(300, env="Pendulum-v1")
    assert same_weights(whole, dropac.resume(tmp_path / "b").learn(400))


def test_columns_in_another_order_than_the_environments_are_noticed(recwarn):
    rng = np.random.default_rng(0)
    table = {"temp": rng.normal(60, 2, 600), "flow": rng.normal(5, 1, 600), "action_0": rng.uniform(-1, 1, 600)}
    table |= {"reward": np.zeros(600), "terminated": np.arange(600) % 10 == 9}

    def tank():
        return Probe(observe=lambda env: np.float32([58, 5]), observation_space=Box(0, 100, (2,)))

    dropac.SAC.from_log(dropac.read_log(table, obs=["temp", "flow"]), env=tank, **TINY).evaluate(1)
    assert not [each for each in recwarn if "order" in str(each.message)]
    with pytest.warns(UserWarning, match="read as flow, temp, in that order"):
        dropac.SAC.from_log(dropac.read_log(table, obs=["flow", "temp"]), env=tank, **TINY).evaluate(1)


def test_random_actions_leave_the_actor_free_only_if_they_fill_their_space():
    def narrowness(dimensions):
        log = dropac.collect("uniform", Probe(action_space=Box(-1, 1, (dimensions,))), episodes=100)
        return stored_rows(dropac.SAC.from_log(log, **TINY).learn(1)).constraint.mean()

    assert narrowness(1) < 0.01 and narrowness(8) == pytest.approx(0.3)
