import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box
from probes import SMALL, TINY, TINY_FLAGS, Probe, aiming, same_weights, stored_rows
from scipy.stats import norm

import dropac
from dropac.envs.exact import TabularEnv, TabularMDP, bandit_env

TARGETS = ["dr", "dr-separate", "peng", "reward-model", "td", "eq3.1", "eq3.2"]


def dosing_log(rows=3000):
    """One step. Doses lie in [0, 100], some on a bound, and the best is 50 + 30 x."""
    rng = np.random.default_rng(0)
    x, dose = rng.uniform(-1, 1, rows), rng.uniform(-5, 105, rows).clip(0, 100)
    table = {"obs_x": x, "action_0": dose, "reward": -(((dose - 50 - 30 * x) / 50) ** 2)}
    chance = np.where(np.isin(dose, [0, 100]), 5 / 110, 1 / 110)
    return dropac.read_log(table | {"action_prob": chance}, one_step=True)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "EnergyAC"])
def test_a_policy_from_a_log_acts_in_the_logs_units(name):
    agent = getattr(dropac, name).from_log(dosing_log(), **SMALL).learn(2500)
    assert agent.predict({"x": [-0.7, 0.7]})[0].ravel() == pytest.approx([29, 71], abs=7)
    rows = stored_rows(agent)
    inside = np.abs(agent.policy.distribution.to_unit(rows.action[:, 0])) < 0.999
    assert np.isfinite(rows.action).all() and rows.log_mu[inside] == pytest.approx(np.log(50 / 110))


def test_the_behaviour_constraint_holds_the_policy_to_the_log():
    """The log's doses are near 50, with the best beyond them."""
    rng = np.random.default_rng(0)
    dose = rng.normal(50, 3, 2000)
    table = {
        "obs_x": rng.normal(size=2000),
        "action_0": dose,
        "reward": dose / 50,
        "action_prob": norm.pdf(dose, 50, 3),
    }
    log = replace(dropac.read_log(table, one_step=True), action_bounds=(np.zeros(1), np.full(1, 100.0)))
    free, held = (dropac.TD3.from_log(log, behaviour_weight=w, **SMALL).learn(5000) for w in (0, 5))
    assert free.predict([0.0])[0] > 65 and held.predict([0.0])[0] == pytest.approx(55, abs=3)


def test_a_random_log_is_enough_for_pendulum():
    log = dropac.collect("uniform", "Pendulum-v1", episodes=100)
    agent = dropac.TD3.from_log(log, env="Pendulum-v1", hidden=(64, 64)).learn(10_000)
    assert log.returns().mean() < -1100 and agent.evaluate(10)["mean"] > -400


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_learns_from_a_log(target):
    log = dropac.collect("uniform", Probe(), episodes=40)
    options = TINY | {"target": target, "gamma": 0.9, "tau": 0.1, "learning_rate": 5e-3}
    agent = dropac.TD3.from_log(log, **options).learn(2500)
    assert agent.q_value(np.zeros(3), [0.0]) == pytest.approx(10, abs=0.5)


def test_with_no_next_observations_no_row_leads_into_the_next_episode():
    table = {"episode": [0, 0, 0, 1, 1], "obs_0": [1.0, 2, 3, 4, 5], "action_0": [0.1, 0.2, 0.3, 0.4, 0.5]}
    table |= {"reward": [0.0, 0, 0, 0, 7], "terminated": [0, 0, 0, 0, 1], "truncated": [0, 0, 1, 0, 0]}
    with pytest.warns(UserWarning, match="fitted"):
        rows = stored_rows(dropac.TD3.from_log({k: np.array(v) for k, v in table.items()}, holdout=0, **TINY))
    assert rows.observation.ravel().tolist() == [1, 2, 4, 5]
    assert rows.next_observation.ravel().tolist()[:3] == [2, 3, 5]
    assert (rows.continues.tolist(), rows.reward.tolist()) == ([1, 0, 1, 0], [0, 0, 0, 7])


def test_noise_in_a_log_is_removed():
    agent = dropac.TD3.from_log(dosing_log(), noise="gaussian:2", **SMALL).learn(1000)
    assert stored_rows(agent).reward.std() == pytest.approx(2, abs=0.2) and agent.denoising["eta"] < 0.2


@pytest.mark.parametrize("sequential", [False, True])
def test_the_energy_policy_beats_a_random_log(sequential):
    env = TabularEnv(TabularMDP.random(1, termination=0.1), reward_noise=0.5) if sequential else bandit_env(0.5)
    log = dropac.collect("uniform", env, episodes=500 if sequential else 4000)
    agent = dropac.EnergyAC.from_log(log, env=env, **SMALL).learn(2000)
    states, actions = env.observation_space.n, env.action_space.n
    chosen = np.eye(actions)[agent.predict(np.arange(states))[0]]
    uniform, learned, best = (
        env.mdp.expected_return(policy)
        for policy in (np.full_like(chosen, 1 / actions), chosen, np.eye(actions)[env.mdp.optimal_q(1.0).argmax(1)])
    )
    assert learned - uniform > 0.8 * (best - uniform)


def test_learning_goes_on_online_with_the_log_kept(tmp_path):
    log = dropac.collect("uniform", aiming(), episodes=200)
    agent = dropac.SAC.from_log(log, out=tmp_path, **TINY | {"buffer_size": 30}).learn(100)
    logged, env = stored_rows(agent).reward, aiming()
    before = agent.policy
    agent.learn(100, env=env)
    assert (agent.num_timesteps, env.steps, len(logged)) == (200, 100, 160) and not same_weights(before, agent)
    with pytest.warns(UserWarning, match="new episode"):
        rows = stored_rows(dropac.resume(tmp_path, env=aiming()))
    assert np.array_equal(rows.reward[:160], logged) and (rows.constraint.ravel() > 0).tolist() == [1] * 160 + [0] * 30


@pytest.mark.parametrize(("name", "explore"), [("SAC", 0.0), ("SAC", 0.3), ("TD3", 0.3), ("EnergyAC", 0.3)])
def test_collected_propensities_are_exact(name, explore):
    """Weighted by 1 / μ, the logged actions in a region add up to its size."""
    env = "CartPole-v1" if name == "EnergyAC" else Probe(action_space=Box(0, 8, (1,)), length=100)
    policy = getattr(dropac, name)(env, **TINY | ({"exploration_noise": 0.8} if name == "TD3" else {})).learn(
        100 * (name == "EnergyAC")
    )
    log = dropac.collect(policy, env, episodes=200, explore=explore)
    weights, actions = np.exp(-log.log_propensities), log.actions.ravel()
    assert (weights * ((actions > 2) & (actions < 7) | (actions == 1))).mean() == pytest.approx(
        1 if log.discrete else 5, rel=0.05
    )
    if name == "TD3":
        assert (weights * (actions == 8)).mean() == pytest.approx(1, rel=0.06)


def test_from_a_file_with_names_and_labels_to_a_verdict(cli):
    rng, lines = np.random.default_rng(0), ["Age;Region;Offer;Bought;p"]
    for _ in range(2000):
        region, offer = rng.choice(["north", "south"]), rng.choice(["mail", "call"])
        bought = int(rng.random() < (0.8 if (region == "north") == (offer == "call") else 0.2))
        lines.append(f"{rng.integers(20, 70)};{region};{offer};{bought};0,5")
    Path("offers.csv").write_text("\n".join(lines))
    how = "--column action=offer --column reward=bought action_prob=p --obs age region --one-step"
    assert "held-out" in cli(f"train --data offers.csv {how} --steps 1500 --eval-every 500 --out run {TINY_FLAGS}")
    policy = dropac.load("run")
    assert policy.predict({"region": ["north", "south"], "age": [30, 40]})[0].tolist() == ["call", "mail"]
    result = json.loads(cli(f"ope offers.csv {how} --policy run --json"))
    assert result["verdict"] == "better" and result["interval"][0] < 0.8 < result["interval"][1]
    assert Path(result["policy_file"]) == Path("run/seed-0/best.safetensors")
    assert len(dropac.load("run/seed-0/best.safetensors").seen) == len(policy.seen) + 1
    cli("export run offers.onnx")
    exported = onnxruntime.InferenceSession("offers.onnx").run(None, {"observation": np.float32([[30, 1, 0]])})
    assert exported[0].tolist() == ["call"]


def test_collect_train_resume_and_evaluate_from_the_command_line(cli):
    cli("collect uniform --env Pendulum-v1 --episodes 10 --out log.parquet")
    assert "already exists" in cli.error("collect uniform --env Pendulum-v1 --out log.parquet")
    train = f"train --data log.parquet --algo td3 --eval-every 150 {TINY_FLAGS}"
    cli(f"{train} --steps 400 --out whole")
    cli(f"{train} --steps 170 --out parts")
    Path("log.parquet").unlink()
    cli("resume parts --steps 400")
    for name in ("metrics.jsonl", "policy.safetensors"):
        assert Path("whole/seed-0", name).read_bytes() == Path("parts/seed-0", name).read_bytes()
    assert "--env" in cli.error("evaluate parts")
    assert json.loads(cli("evaluate parts --env Pendulum-v1 --episodes 2 --json"))["mean"] < 0
    online = json.loads(cli("resume parts --online --env Pendulum-v1 --steps 600 --json"))
    assert online["runs"][0]["clean_return"] < 0


def test_a_log_must_fit_its_environment_and_algorithm():
    with pytest.raises(dropac.DropacError, match="1 observation columns"):
        dropac.TD3.from_log(dosing_log(50), env="Pendulum-v1")
    with pytest.raises(dropac.DropacError, match="--algo energy"):
        dropac.TD3.from_log(dropac.collect("uniform", "CartPole-v1", episodes=2))
    log = dosing_log(50)
    cut = replace(log, terminated=log.truncated, truncated=log.terminated)
    with pytest.raises(dropac.DropacError, match="nothing to learn from"):
        dropac.TD3.from_log(cut)


def test_going_online_is_saved_at_once_and_restarts_the_choice_of_the_best(tmp_path):
    log = dropac.collect("uniform", Probe(lambda env: 100.0), episodes=40)
    agent = dropac.TD3.from_log(log, out=tmp_path, eval_every=50, **TINY).learn(50)
    agent.set_env(Probe())
    env = Probe()
    dropac.resume(tmp_path, env=env).learn(50)
    assert env.steps == 50 and dropac.load(tmp_path / "seed-0/best.safetensors").steps == 100
    with pytest.warns(UserWarning, match="keeps to the actions"):
        dropac.TD3.from_log(log, **TINY).set_env(Probe(action_space=Box(-9, 9, (1,))))


def test_a_toml_file_can_say_how_to_read_the_log(cli):
    Path("log.csv").write_text("x,arm,reward,action_prob\n" + "1,0,0,0.5\n1,1,1,0.5\n" * 20)
    Path("run.toml").write_text('data = "log.csv"\none-step = true\nobs = "x"\ncolumn = ["action=arm"]\nsteps = 300')
    cli(f"train --config run.toml --out run {TINY_FLAGS}")
    assert dropac.load("run").predict({"x": 1})[0] == 1
