"""Small jobs, and environments that misbehave in the worker that steps them."""

import multiprocessing
import os
import signal
import time
import warnings
from pathlib import Path

import gymnasium as gym
import psutil
from probes import TINY, Probe

from dropac.config import Config
from dropac.runs.folder import Manifest, RunFolder
from dropac.runs.jobs import Job
from dropac.runs.starting import UserObjects


def job(path, env="Pendulum-v1", steps=400, **options):
    folder = RunFolder(path)
    config = Config.from_options(
        TINY | {"eval_every": 0, "log_every": 100} | options, env in ("CartPole-v1", "rigs:Doors")
    )
    folder.create(Manifest(config, env, steps))
    return Job(folder, steps, UserObjects(env), final_episodes=1, curve=False)


def crashing(folder, crashes=1, at=30):
    """Kills its process at step `at`, the first `crashes` times.

    It leaves a child alive that holds the worker's pipes, as an asynchronous vector environment does.
    """

    def reward(env):
        count = len(list(Path(folder).glob("crash-*")))
        if env.steps == at and count < crashes:
            Path(folder, f"crash-{count}").touch()
            multiprocessing.get_context("fork").Process(target=_linger, args=(os.getppid(),)).start()
            os.kill(os.getpid(), signal.SIGKILL)
        return 0.0

    return Probe(reward)


def _linger(pytest_pid):
    os.close(1)
    os.close(2)
    while psutil.pid_exists(pytest_pid):
        time.sleep(1)


def talkative():
    def reward(env):
        if env.steps == 1:
            os.write(1, f"on {len(os.sched_getaffinity(0))} cores\n".encode())
            warnings.warn("the arm is warm", stacklevel=1)
        return 0.0

    return Probe(reward)


gym.register("Crashing-v0", crashing)
gym.register("Talkative-v0", talkative)
