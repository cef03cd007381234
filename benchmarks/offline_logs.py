"""Logs of four kinds for each locomotion task, made as D4RL's were (Fu et al. 2020), from one run of the default SAC.

They are kept in build/benchmarks/logs. Delete that folder to make them again.
"""

import json
from dataclasses import replace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from harness import SCRATCH

import dropac

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
KINDS = ("random", "replay", "medium", "expert")
ROWS, REPLAY_STEPS, EXPERT_STEPS = 100_000, 50_000, 150_000
MEDIUM_SHARE = 1 / 3


class Recording(gym.Wrapper):
    """Keeps the transitions of the replay log, and no propensity."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        return self.seen, info

    def step(self, action):
        result = self.env.step(action)
        if len(self.rows) < REPLAY_STEPS:
            self.rows.append((self.seen, np.array(action), *result[:4]))
        self.seen = result[0]
        return result

    def log(self):
        names = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
        columns = dict(zip(names, map(np.array, zip(*self.rows, strict=True)), strict=True))
        columns["truncated"][-1] = not columns["terminated"][-1]
        bounds = self.action_space.low.astype(float), self.action_space.high.astype(float)
        return replace(dropac.read_log(columns), action_bounds=bounds)


class Logs(NamedTuple):
    env: str
    seed: int = 1000

    @property
    def folder(self):
        return SCRATCH / "logs" / f"{self.env}-{self.seed}"

    def path(self, kind):
        return self.folder / f"{kind}.parquet"

    def scores(self):
        """The mean return in each log, and that of the replay run's last policy as `online`."""
        return json.loads((self.folder / "scores.json").read_text())

    def make(self):
        if (self.folder / "scores.json").exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        recording = Recording(gym.make(self.env))
        agent = dropac.SAC(recording, eval_env=self.env, seed=self.seed, device="cpu", eval_every=0)
        policies = {}

        def keep(record):
            if record["kind"] == "train" and record["step"] % (1000 if record["step"] < REPLAY_STEPS else 10_000) == 0:
                policies[record["step"]] = agent.policy

        online = agent.learn(REPLAY_STEPS, callback=keep).evaluate(20)["mean"]
        logs = {"replay": recording.log()}
        agent.learn(EXPERT_STEPS - REPLAY_STEPS, callback=keep)
        expert = max(list(policies.values())[-10:], key=self._mean_return)
        goal = MEDIUM_SHARE * self._mean_return(expert)
        medium = next(policy for policy in policies.values() if self._mean_return(policy) >= goal)
        medium.save(self.folder / "medium")
        expert.save(self.folder / "expert")
        logs |= {
            "random": self.collected("uniform"),
            "medium": self.collected(medium),
            "expert": self.collected(expert),
        }
        for kind, log in logs.items():
            dropac.write_log(log, self.path(kind))
        scores = {kind: log.returns().mean() for kind, log in logs.items()} | {"online": online}
        (self.folder / "scores.json").write_text(json.dumps(scores))

    def collected(self, policy):
        """Whole episodes, up to about ROWS rows."""
        episodes = 1.2 * ROWS / dropac.collect(policy, self.env, 10, self.seed).lengths.mean()
        log = dropac.collect(policy, self.env, int(episodes), self.seed)
        return log.select(log.starts[:-1] < ROWS)

    def _mean_return(self, policy):
        return dropac.collect(policy, self.env, 5, self.seed).returns().mean()
