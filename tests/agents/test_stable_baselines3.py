"""Scripts written for Stable-Baselines3, run with its real callbacks, wrappers and helpers."""

import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from probes import TINY, Probe, counting, same_weights, stored_rows
from rigs import Reach
from stable_baselines3.common import callbacks, logger, noise
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from stable_baselines3.sac import MlpPolicy

import dropac
from dropac import SAC, TD3, EnergyAC

PENDULUM = "Pendulum-v1"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gaussian(sigma, mean=0.0):
    return noise.NormalActionNoise(np.full(np.shape(sigma), mean), np.array(sigma))


@pytest.mark.parametrize(
    ("kind", "keywords", "settings"),
    [
        (SAC, {"n_steps": 1}, {"window": 1}),
        (SAC, {"n_steps": 3, "batch_size": 256}, {"window": 3, "batch_size": 258, "target": "dr"}),
        (SAC, {"n_steps": 2, "preset": "textbook"}, {"target": "peng", "trace_lambda": 1, "eta": 1}),
        (SAC, {"train_freq": 8, "gradient_steps": 16}, {"updates_per_step": 2}),
        (SAC, {"train_freq": (4, "step"), "n_envs": 2}, {"updates_per_step": 1 / 8}),
        (SAC, {"train_freq": (1, "episode"), "gradient_steps": -1}, {"updates_per_step": 1}),
        (SAC, {"ent_coef": "auto_0.3", "device": torch.device("cpu")}, {"initial_alpha": 0.3, "device": "cpu"}),
        (SAC, {"target_update_interval": 4, "tau": 0.02}, {"tau": 0.005}),
        (
            SAC,
            {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [8]}, "activation_fn": torch.nn.ReLU}},
            {"hidden": (8,)},
        ),
        (TD3, {"action_noise": gaussian([0.1])}, {"exploration_noise": 0.1}),
        (TD3, {"action_noise": noise.VectorizedActionNoise(gaussian([0.3]), 2)}, {"exploration_noise": 0.3}),
        (EnergyAC, {"gradient_steps": 2, "target_update_interval": 500}, {"updates_per_step": 0.5, "tau": 1 / 250}),
    ],
)
def test_keywords_keep_their_meaning(kind, keywords, settings):
    config = kind("MlpPolicy", "CartPole-v1" if kind is EnergyAC else PENDULUM, **keywords).config
    assert {name: getattr(config, name) for name in settings} == settings


def test_gradient_steps_are_shared_among_the_environments_of_a_vector():
    model = SAC(MlpPolicy, make_vec_env(PENDULUM, 4), gradient_steps=2)
    assert (model.n_envs, model.updates_per_step) == (4, 0.5)


@pytest.mark.parametrize(
    "action_noise", [gaussian([0.1, 0.2]), gaussian([0.1], 0.5), noise.OrnsteinUhlenbeckActionNoise([0.0], [0.1])]
)
def test_other_action_noise_is_refused(action_noise):
    with pytest.raises(dropac.DropacError, match="exploration_noise"):
        TD3("MlpPolicy", PENDULUM, action_noise=action_noise)


def test_get_env_suits_the_way_that_the_agent_is_used():
    env = Probe()
    assert SAC(env, **TINY).get_env() is env
    model = SAC("MlpPolicy", env, **TINY)
    for agent in (model, SAC.load(model.save("model"), env)):
        vec_env = agent.get_env()
        assert isinstance(vec_env, VecEnv) and vec_env.envs == [env] and agent.env is vec_env
        _, rewards, dones, _ = vec_env.step(agent.predict(vec_env.reset())[0])
        assert (rewards.tolist(), dones.tolist()) == ([1], [False])
        assert evaluate_policy(agent, vec_env, 2, warn=False) == (5, 0)


@pytest.mark.parametrize("ends", [False, True])
def test_a_vec_env_gives_the_transitions_of_a_plain_one_even_if_it_reuses_its_array(ends):
    shared = np.zeros(3, np.float32)
    reusing = counting(3, ends)
    observe = reusing.observe
    reusing.observe = lambda env: np.add(observe(env), 0, out=shared)
    envs = (counting(3, ends), DummyVecEnv([lambda: reusing]))
    plain, wrapped = (stored_rows(SAC(env, **TINY).learn(10)) for env in envs)
    assert all(map(np.array_equal, plain, wrapped))


def test_the_callbacks_that_evaluate_and_stop():
    def steps_with(callback):
        return SAC(Probe(), n_envs=1, **TINY).learn(40, callback).num_timesteps

    def evaluating(**children):
        return callbacks.EvalCallback(Monitor(Probe()), eval_freq=4, best_model_save_path=".", verbose=0, **children)

    assert steps_with(callbacks.StopTrainingOnMaxEpisodes(2)) == 10
    assert steps_with(evaluating(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(5))) == 4
    assert steps_with(evaluating(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1))) == 12
    assert SAC.load("best_model").num_timesteps == 4
    every = callbacks.EveryNTimesteps(7, callbacks.ConvertCallback(lambda variables, _: False))
    assert steps_with(callbacks.CallbackList([every])) == 7


def test_a_callback_sees_each_rollout_and_each_step_as_a_vec_env_gives_it():
    events = []

    class Watching(callbacks.BaseCallback):
        def _on_rollout_start(self):
            events.append("(")

        def _on_step(self):
            events.append(str(self.locals["new_obs"]["age"][0]))
            return True

        def _on_rollout_end(self):
            events.append(")")

    space = spaces.Dict(age=spaces.Discrete(9))
    for train_freq, expected in ((2, "(12)(01)(2)"), ((1, "episode"), "(120)(12)")):
        events.clear()
        env = Probe(observe=lambda env: {"age": env.age}, length=3, observation_space=space)
        SAC(env, train_freq=train_freq, gradient_steps=-1, **TINY).learn(5, callback := Watching())
        assert "".join(events) == expected
        assert callback.locals["actions"].tolist() == [env.actions[-1].tolist()]


def test_going_on_from_a_checkpoint_counts_on_and_needs_no_second_warm_up():
    def checkpoints():
        return callbacks.CheckpointCallback(40, "saved", save_replay_buffer=True)

    first = SAC("MlpPolicy", PENDULUM, **TINY).learn(80, checkpoints())
    model = SAC.load("saved/rl_model_80_steps")
    assert (model.num_timesteps, model.replay_buffer.size()) == (80, 0)
    model.load_replay_buffer("saved/rl_model_replay_buffer_80_steps.pkl")
    assert model.replay_buffer.size() == 80
    model.learn(40, checkpoints(), reset_num_timesteps=False)
    assert model.num_timesteps == dropac.load("saved/rl_model_120_steps.zip").steps == 120
    assert dropac.load("saved/rl_model_40_steps.zip").steps == 40 and not same_weights(first, model)
    assert np.array_equal(stored_rows(model).reward[:80], stored_rows(first).reward)
    assert not stored_rows(model).continues[79]
    assert SAC.load("saved/rl_model_80_steps").learn(10).num_timesteps == 10
    assert model.learn(10, reset_num_timesteps=True).num_timesteps == 10


def test_a_new_agent_reads_a_buffer_from_its_own_origin():
    def clock(start):
        space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        return Probe(observe=lambda env: np.array([start + env.steps]), observation_space=space)

    SAC(clock(1e9), **TINY).learn(3).save_replay_buffer("buffer")
    for steps in (0, 1):
        agent = SAC(clock(1e9 + 50), **TINY).learn(steps)
        agent.load_replay_buffer("buffer")
        origin = agent.policy.spaces.observations.origin
        assert (stored_rows(agent).next_observation + origin - 1e9).ravel().tolist() == [1, 2, 3]


def test_a_buffer_whose_rows_would_mean_something_else_is_refused():
    SAC(PENDULUM, **TINY).learn(5).save_replay_buffer("buffer")
    for agent, message in ((TD3(PENDULUM, **TINY), "another algorithm"), (SAC(Probe(), **TINY), "other observations")):
        with pytest.raises(dropac.DropacError, match=message):
            agent.load_replay_buffer("buffer")


def test_tensorboard_folders_are_numbered_and_continued():
    def folders():
        return {path.name: len(list(path.iterdir())) for path in Path("board").iterdir()}

    model = SAC("MlpPolicy", Probe(), tensorboard_log="board", **TINY).learn(20).learn(5)
    assert folders() == {"SAC_1": 2}
    assert any(b"rollout/ep_rew_mean" in path.read_bytes() for path in Path("board/SAC_1").iterdir())
    model.learn(5, reset_num_timesteps=True).learn(5, tb_log_name="other").save("model")
    SAC.load("model", Probe(), tensorboard_log="board").learn(5, reset_num_timesteps=False)
    SAC("MlpPolicy", Probe(), tensorboard_log="board", **TINY).learn(5)
    assert folders() == {"SAC_1": 2, "SAC_2": 2, "SAC_3": 1, "other_1": 1}


def test_summaries_follow_log_interval_and_reach_a_logger_of_the_users(capsys):
    model = SAC("MlpPolicy", counting(), verbose=1, stats_window_size=2, **TINY).learn(30, log_interval=3)
    lines = [line for line in capsys.readouterr().err.splitlines() if "ep_rew_mean" in line]
    assert len(lines) == 2 and "rollout/ep_rew_mean 52.5" in lines[0]
    assert list(model.ep_info_buffer) == [{"r": 115, "l": 5}, {"r": 140, "l": 5}]
    model.set_logger(logger.configure("log", ["csv"]))
    model.learn(20, callbacks.LogEveryNTimesteps(45), log_interval=None)
    assert pd.read_csv("log/progress.csv")["time/total_timesteps"].tolist() == [45]


def test_a_second_copy_never_empties_the_monitor_file():
    model = SAC("MlpPolicy", lambda: Monitor(Probe(), "."), out="run", eval_every=10, **TINY).learn(30)
    with pytest.raises(dropac.DropacError, match="records to files"):
        model.evaluate()
    assert len(load_results(".")) == 6


def test_returns_under_vec_normalize_are_the_tasks_own_and_evaluation_gets_its_statistics():
    def normalised():
        return VecNormalize(DummyVecEnv([counting]))

    records = []
    env, eval_env = normalised(), normalised()
    model = SAC("MlpPolicy", env, eval_env=eval_env, **TINY).learn(10, records.append)
    assert [(record["observed_return"], record["clean_return"]) for record in records] == [(15, 15), (40, 40)]
    assert model.get_vec_normalize_env() is env and model.evaluate(1)["mean"] == 15
    assert eval_env.training and np.array_equal(eval_env.obs_rms.mean, env.obs_rms.mean)
    assert SAC.load(model.save("model"), env).num_timesteps == 10
    with pytest.raises(dropac.DropacError, match=r"VecNormalize\.load"):
        SAC.load("model", normalised())
    with pytest.raises(dropac.DropacError, match=r"VecNormalize\.load"):
        model.set_env(normalised())
    for use_plain in (model.set_env, lambda env: SAC.load("model", env), lambda env: dropac.collect("model", env, 1)):
        with pytest.raises(dropac.DropacError, match="trained behind VecNormalize"):
            use_plain(counting())
    assert model.get_env() is env


def test_a_run_under_vec_normalize_resumes_exactly():
    def normalised():
        return VecNormalize(make_vec_env(PENDULUM, 2))

    whole = SAC(normalised(), **TINY).learn(160)
    SAC(normalised(), out="run", **TINY).learn(90)
    assert same_weights(whole, dropac.resume("run", normalised()).learn(70))


def test_a_schedule_of_progress_runs_from_1_to_0_over_the_steps():
    model = SAC("MlpPolicy", gym.make(PENDULUM), learning_rate=lambda progress: 0.01 * progress, **TINY).learn(250)
    # The first update is at step 50, and the hundredth at step 150.
    assert [float(model._run.loop.learner.schedule(n)) for n in (0, 100, 200)] == pytest.approx(
        [0.008, 0.004, 0], abs=2e-5
    )


def test_dropac_itself_imports_neither_stable_baselines3_nor_torch():
    program = (
        "import sys; sys.modules.update(torch=None, stable_baselines3=None); import dropac\n"
        "dropac.SAC('MlpPolicy', 'Pendulum-v1', verbose=1, n_steps=2).save_replay_buffer('buffer')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_collect_records_one_of_their_models():
    model = stable_baselines3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, seed=0)
    log = dropac.collect(model, "CartPole-v1", episodes=3, explore=0.5)
    follows = model.predict(log.values, deterministic=True)[0] == log.actions
    assert np.exp(log.log_propensities) == pytest.approx(0.25 + 0.5 * follows)


def test_her_replay_buffer_means_hindsight():
    def model(env=Reach, **kwargs):
        return dropac.SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=kwargs)

    with warnings.catch_warnings(action="error"):
        assert model(n_sampled_goal=4, goal_selection_strategy=GoalSelectionStrategy.FUTURE).config.given["hindsight"]
    with pytest.warns(UserWarning, match="goal_selection_strategy=future, not final"):
        model(goal_selection_strategy="final", copy_info_dict=True)
    with pytest.raises(dropac.DropacError, match="achieved_goal"):
        model("Pendulum-v1")
