"""What every algorithm promises with every target."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from probes import SMALL, TINY, Probe, same_weights

import dropac

TARGETS = ["dr", "dr-separate", "peng", "reward-model", "td", "eq3.1", "eq3.2"]
CASES = [(name, target) for name in ("SAC", "TD3", "DDPG") for target in TARGETS]
CASES += [(name, target) for name in ("EnergyAC", "discrete") for target in TARGETS[:5]]


def agent_for(name, reward, **options):
    kind, space = (dropac.EnergyAC, Discrete(3, start=-1)) if name == "discrete" else (getattr(dropac, name), None)
    env = Probe(reward, length=5, action_space=space)
    return kind(env, **options), env


@pytest.mark.parametrize(("name", "target"), CASES)
def test_contract(name, target, tmp_path):
    """With a constant observation, reward 1 and γ 0.9, Q is 10. Taking the time limit for an end gives 3.57."""
    options = TINY | {"target": target, "gamma": 0.9, "tau": 0.1, "learning_rate": 5e-3}
    if name not in ("TD3", "DDPG"):
        options["initial_alpha"] = 1e-4
    agent, env = agent_for(name, None, **options)
    records = []
    assert agent.learn(2500, callback=records.append) is agent
    assert agent.num_timesteps == env.steps == 2500

    observation = np.zeros(3, np.float32)
    action, state = agent.predict(observation)
    assert env.action_space.contains(action) and state is None
    assert agent.q_value(observation, action) == pytest.approx(10, abs=0.5)
    actions, _ = agent.predict(np.zeros((50, 3)), deterministic=False)
    assert actions.shape == (50, *env.action_space.shape) and all(map(env.action_space.contains, actions))
    assert agent.q_value(np.zeros((50, 3)), actions).shape == (50,)

    last = [record for record in records if record["kind"] == "train"][-1]
    assert (last["trace_length"] > 1) == (target in ("dr", "dr-separate", "peng"))
    assert last["eta"] == 1

    loaded = dropac.load(agent.save(tmp_path / "policy"))
    assert np.array_equal(loaded.predict(observation)[0], action)
    assert loaded.q_value(observation, action) == agent.q_value(observation, action)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "EnergyAC", "discrete"])
def test_rare_large_reward_beats_a_sure_small_one(name):
    def reward(env):
        return 100.0 * (env.np_random.random() < 0.02) if np.sum(env.action) > 0 else 1.0

    space = Discrete(2) if name == "discrete" else Box(-1, 1, (1,))
    env = Probe(reward, length=1, ends=True, action_space=space)
    kind = dropac.EnergyAC if name == "discrete" else getattr(dropac, name)
    agent = kind(env, seed=1, **SMALL | {"learning_starts": 6000}).learn(12_000)
    assert np.sum(agent.predict(np.zeros(3))[0]) > 0


def test_a_seed_gives_one_run_however_it_is_split():
    whole = dropac.SAC("Pendulum-v1", seed=3, **TINY).learn(300)
    parts = dropac.SAC("Pendulum-v1", seed=3, **TINY).learn(37)
    for steps in (80, 1, 182):
        parts.predict(np.ones(3), deterministic=False)
        parts.learn(steps)
    assert same_weights(whole, parts)
    assert not same_weights(whole, dropac.SAC("Pendulum-v1", seed=4, **TINY).learn(300))


@pytest.mark.parametrize("algo", ["SAC", "TD3", "DDPG"])
def test_textbook_preset_is_plain(algo):
    config = getattr(dropac, algo)("Pendulum-v1", preset="textbook").config
    assert (config.target, config.hidden, config.batch_size, config.window) == ("td", (256, 256), 256, 1)
    assert (config.policy_delay, config.n_critics) == {"SAC": (1, 2), "TD3": (2, 2), "DDPG": (1, 1)}[algo]
    assert not (config.normalise_critic or config.normalise_observations or config.scale_rewards)


@pytest.mark.parametrize(
    "option",
    [{"window": 3}, {"trace_lambda": 0.5}, {"eta": 0.0}, {"reward_inputs": "state-action"}, {"model_batch": "shared"}],
)
def test_options_reach_the_update(option):
    options = TINY | {"batch_size": 12, "eta": 0.5}
    usual, changed = (dropac.SAC("Pendulum-v1", **options | extra).learn(150) for extra in ({}, option))
    assert not np.array_equal(usual.policy.critics[0][0].weight, changed.policy.critics[0][0].weight)
