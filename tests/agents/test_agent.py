"""The Python front. `benchmarks/sb3_compatibility.py` tries the same with the real Stable-Baselines3."""

import gymnasium as gym
import numpy as np
import optax
import pytest
from probes import TINY, Probe, counting, same_weights, stored_rows

import dropac


def test_the_lines_of_a_stable_baselines3_user(tmp_path, capsys):
    keywords = {"learning_rate": 3e-4, "train_freq": 1, "ent_coef": "auto", "target_entropy": "auto", "seed": None}
    keywords |= {"policy_kwargs": {"net_arch": [16, 16]}, "batch_size": 16, "learning_starts": 50}
    model = dropac.SAC("MlpPolicy", gym.make("Pendulum-v1"), tensorboard_log=tmp_path / "tb", **keywords)
    model.learn(total_timesteps=400, log_interval=4, progress_bar=True)
    assert "400 of 400" in capsys.readouterr().err and list(tmp_path.glob("tb/SAC/events*"))
    model.save(tmp_path / "sac_pendulum")
    loaded = dropac.SAC.load(tmp_path / "sac_pendulum", env=gym.make("Pendulum-v1"))
    assert loaded.config.hidden == (16, 16) and same_weights(model, loaded)
    assert np.array_equal(loaded.predict(np.ones(3))[0], model.predict(np.ones(3))[0])
    assert not same_weights(model, loaded.learn(100))
    assert not np.allclose(stored_rows(loaded).log_mu, -np.log(2))
    with pytest.raises(dropac.DropacError, match=r"Use SAC\.load"):
        dropac.TD3.load(tmp_path / "sac_pendulum")
    assert dropac.SAC.load(tmp_path / "sac_pendulum.zip", target="peng").config.trace_lambda == 0.7
    with pytest.raises(dropac.DropacError, match="change the saved networks"):
        dropac.SAC.load(tmp_path / "sac_pendulum", env="Pendulum-v1", hidden=[8])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"train_freq": 4}, "updates_per_step"),
        ({"gradient_steps": 8}, "updates_per_step"),
        ({"action_noise": object()}, "exploration_noise"),
        ({"ent_coef": 0.2}, "initial_alpha"),
        ({"policy_kwargs": {"activation_fn": max}}, "hidden"),
        ({"learning_rate": lambda progress_remaining: 1e-3 * progress_remaining}, "Optax"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"policy": "CnnPolicy"}, "no images"),
        ({"hidden": 64}, "hidden must be a list"),
        ({"seed": 1.5}, "seed must be a whole number"),
    ],
)
def test_other_keywords_are_refused_with_our_name(keywords, message):
    with pytest.raises(dropac.DropacError, match=message):
        dropac.SAC("Pendulum-v1", **keywords)


def test_a_negative_step_count_is_refused():
    with pytest.raises(dropac.DropacError, match="total_timesteps must be 0 or more"):
        dropac.SAC("Pendulum-v1").learn(-1)


class StableBaselinesVecEnv:
    """The interface of its `VecEnv`, over one environment."""

    num_envs, unwrapped = 1, property(lambda self: self)

    def __init__(self, env):
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def seed(self, seed):
        self.env.np_random = np.random.default_rng(seed)

    def reset(self):
        return self.env.reset()[0][None]

    def step(self, actions):
        self.actions = actions
        return self.step_wait()

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.env.step(self.actions[0])
        info, done = {"terminal_observation": observation, "TimeLimit.truncated": truncated}, terminated or truncated
        return self.reset() if done else observation[None], np.array([reward]), np.array([done]), [info]


@pytest.mark.parametrize("ends", [False, True])
def test_a_vec_env_gives_the_transitions_of_a_plain_one(ends):
    envs = (counting(3, ends), StableBaselinesVecEnv(counting(3, ends)))
    plain, wrapped = (stored_rows(dropac.SAC(env, **TINY).learn(10)) for env in envs)
    assert all(map(np.array_equal, plain, wrapped))


def test_callbacks_of_each_kind_run_and_can_stop_training():
    calls = []

    class EveryStep:
        def init_callback(self, model):
            self.model = model

        def on_training_start(self, variables, _):
            calls.append(variables["total_timesteps"])

        def update_locals(self, variables):
            self.locals = variables

        def on_step(self):
            self.model.logger.record("mine", self.model.num_timesteps)
            calls.extend(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
            return self.model.num_timesteps < 12

        def on_training_end(self):
            calls.append("end")

    agent, records = dropac.SAC(Probe(), **TINY), []
    assert agent.learn(100, callback=[EveryStep(), records.append]).num_timesteps == 12
    assert calls == [100, 5, 5, "end"] and records[-1] == {"kind": "callback", "step": 12, "mine": 12}
    assert agent.learn(100, callback=lambda record: record["step"] < 20).num_timesteps == 20
    assert agent.learn(100, callback=lambda variables, _: not variables["dones"][0]).num_timesteps == 25


def test_a_run_that_ends_before_its_first_update_says_when_that_comes(recwarn):
    agent = dropac.SAC("Pendulum-v1", updates_per_step=0.5, **TINY)
    before = agent.learn(113).policy.actor[0].weight
    assert "Nothing is learned until step 114" in str(recwarn.pop(UserWarning).message)
    assert not np.array_equal(before, agent.learn(1).policy.actor[0].weight)
    assert not any("Nothing is learned" in str(each.message) for each in recwarn)


@pytest.mark.parametrize("keywords", [{"learning_rate": optax.linear_schedule(1e-3, 0, 64)}, {"schedule": "linear:64"}])
def test_a_schedule_that_reaches_zero_ends_learning(keywords):
    agent = dropac.SAC("Pendulum-v1", policy_tau=1, **TINY, **keywords)
    with pytest.warns(UserWarning, match="learning rate to 0"):
        weights = [agent.learn(steps).policy.actor[0].weight for steps in (0, 120, 100)]
    assert not np.array_equal(weights[0], weights[1]) and np.array_equal(weights[1], weights[2])


def test_a_target_of_ones_own(tmp_path):
    twice = dropac.targets.CriticTarget(lambda terms, config: dropac.targets.Regression(2 * terms.reward), "none")
    agent = dropac.SAC(Probe(), target=twice, out=tmp_path, **TINY | {"learning_rate": 0.01}).learn(600)
    assert agent.q_value(np.zeros(3), [0.0]) == pytest.approx(2, abs=0.1)
    assert dropac.load(tmp_path).config.target == "custom"
    with pytest.raises(dropac.DropacError, match="target="):
        dropac.resume(tmp_path, env=Probe())
