"""Times SBX's training and `predict`, or Stable-Baselines3's tuned DQN. Prints one JSON line."""

import json
import sys
import time
import timeit

# From RL Baselines3 Zoo's hyperparams/dqn.yml.
TUNED_DQN = {
    "CartPole-v1": {
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
        "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128, "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    "LunarLander-v3": {
        "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0,
        "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1, "exploration_fraction": 0.12,
        "exploration_final_eps": 0.1,
    },
}  # fmt: skip
TUNED_STEPS = {"CartPole-v1": 50_000, "LunarLander-v3": 100_000}


def throughput(algo, env, warm, steps):
    import sbx

    model = getattr(sbx, algo)("MlpPolicy", env, seed=0).learn(warm)
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    speed = steps / (time.perf_counter() - started)
    observation = model.env.reset()[0]
    seconds = min(timeit.repeat(lambda: model.predict(observation, deterministic=True), number=1000, repeat=5))
    return {"steps_a_second": speed, "predict_us": 1000 * seconds}


def dqn(env, std, seed, goal, every, episodes):
    """The step and training seconds at which the mean clean return first reaches `goal`, or else the whole run's."""
    import gymnasium as gym
    import numpy as np
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    rng, clean = np.random.default_rng(seed), Monitor(gym.make(env))
    clean.reset(seed=10_000 + seed)
    noisy = gym.wrappers.TransformReward(gym.make(env), lambda reward: reward + std * rng.normal())
    started, result = time.perf_counter(), {"reached": False}
    model = DQN("MlpPolicy", noisy, seed=seed, device="cpu", policy_kwargs={"net_arch": [256, 256]}, **TUNED_DQN[env])

    def check(*_):
        nonlocal started
        if model.num_timesteps % every == 0:
            paused = time.perf_counter()
            result["reached"] = bool(evaluate_policy(model, clean, episodes)[0] >= goal)
            started += time.perf_counter() - paused
        return not result["reached"]

    model.learn(TUNED_STEPS[env], callback=check)
    return result | {"steps": model.num_timesteps, "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps({"throughput": throughput, "dqn": dqn}[arguments.pop("task")](**arguments)))
