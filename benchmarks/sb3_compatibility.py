"""Runs the real Stable-Baselines3's evaluation, vector environments and callbacks on a dropac agent.

It starts itself again in the peer's environment, with dropac installed there.
"""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, peer_python

import dropac

QUICK = {"hidden": (32, 32), "learning_starts": 100}


def check(folder):
    import gymnasium as gym
    from stable_baselines3.common import callbacks, vec_env
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.sac import MlpPolicy

    model = dropac.SAC(MlpPolicy, make_vec_env("Pendulum-v1", 2), learning_rate=1e-3, learning_starts=500)
    solved = callbacks.StopTrainingOnRewardThreshold(-250)
    evaluation = callbacks.EvalCallback(
        make_vec_env("Pendulum-v1", seed=1), solved, eval_freq=1000, best_model_save_path=folder, verbose=0
    )
    model.learn(total_timesteps=30_000, callback=[evaluation, callbacks.CheckpointCallback(1000, folder)])
    assert model.num_timesteps < 30_000, "the evaluation callback should have stopped training"
    assert dropac.load(folder / "rl_model_2000_steps.zip").steps == 2000
    best = dropac.SAC.load(folder / "best_model", env=gym.make("Pendulum-v1"))
    for agent in (model, best, dropac.load(folder / "best_model")):
        mean, _ = evaluate_policy(agent, Monitor(gym.make("Pendulum-v1")), n_eval_episodes=20)
        assert mean > -400, mean
    print(f"evaluate_policy gives {mean:.0f} after {model.num_timesteps} steps")

    for env in (
        make_vec_env("CartPole-v1", 2, vec_env_cls=vec_env.SubprocVecEnv, vec_env_kwargs={"start_method": "spawn"}),
        vec_env.VecNormalize(make_vec_env("CartPole-v1", 2)),
    ):
        model = dropac.EnergyAC("MlpPolicy", env, **QUICK).learn(5000, callbacks.StopTrainingOnMaxEpisodes(10))
        assert 0 < model.num_timesteps < 5000 and evaluate_policy(model, env)[0] > 0
        assert (model.get_vec_normalize_env() is env) == isinstance(env, vec_env.VecNormalize)
        env.close()

    whole = dropac.SAC(make_vec_env("Pendulum-v1", 2), **QUICK).learn(600)
    dropac.SAC(make_vec_env("Pendulum-v1", 2), out=folder / "run", **QUICK).learn(250)
    resumed = dropac.resume(folder / "run", env=make_vec_env("Pendulum-v1", 2)).learn(350)
    assert (whole.policy.actor[0].weight == resumed.policy.actor[0].weight).all()
    print("VecEnvs, callbacks and exact resume work")


if __name__ == "__main__":
    if importlib.util.find_spec("stable_baselines3") is None:
        subprocess.run([peer_python("sb3"), "-m", "pip", "install", "-qe", HERE.parent], check=True)
        sys.exit(subprocess.run([peer_python("sb3"), __file__]).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
