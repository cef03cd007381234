"""A rough time for a study: a model of each run's work, priced by a short probe of this machine."""

import itertools
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.learner.population import program_of
from dropac.learner.targets import TARGETS
from dropac.studies.plan import Run

START_SECONDS = 3.0
"""Opening a run, compiling its update and saving it."""
EPISODE_STEPS = 1000
"""Assumed of an evaluation episode."""

CPU_RATE_FACTOR = 1.4
"""The update's rate of arithmetic over the probe's. Measured on an EPYC: 1.2 at 2×128 units, 1.8 at 2×256."""
CPU_STEP_SECONDS = 130e-6
"""Acting, storing and sampling."""

GPU_ENV_FACTOR = 1.7
GPU_STEP_SECONDS = 170e-6
"""What a member costs its core for each step. These were measured on a Xeon that fed an H100."""
GPU_UPDATE_SECONDS = 0.3e-3
"""One update of one compiled program, whose members all update together."""

_PROBE_SIZE = 64
"""Small enough that BLAS keeps to one core, as each run does."""


def seconds_on_cpu(runs: Sequence[Run], cores: int) -> float:
    flops = CPU_RATE_FACTOR * _probed_flops()
    each = [
        START_SECONDS
        + _env_steps(run) * (run.task.step_seconds + CPU_STEP_SECONDS)
        + _updates(run) * _update_flops(run.manifest.config, run.task.layout) / flops
        for run in runs
    ]
    return max(sum(each) / cores, *each)


def seconds_on_gpu(runs: Sequence[Run], cores: int) -> float:
    """The host steps environments while the GPU updates, so the slower of the two sets the time."""
    stepping = [_env_steps(run) * (GPU_ENV_FACTOR * run.task.step_seconds + GPU_STEP_SECONDS) for run in runs]
    updates: dict[Hashable, float] = defaultdict(float)
    for run in runs:
        program = program_of(run.manifest.config, run.task.layout)
        updates[program] = max(updates[program], _updates(run))
    updating = GPU_UPDATE_SECONDS * sum(updates.values())
    return START_SECONDS * len(updates) + max(sum(stepping) / cores, *stepping, updating)


def duration_in_words(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / size:,.0f} {name}"


def _env_steps(run: Run) -> float:
    config = run.manifest.config
    periodic = run.steps_left // config.eval_every * config.eval_episodes if config.eval_every else 0
    return run.steps_left + (periodic + run.job.final_episodes) * (config.eval_time_limit or EPISODE_STEPS)


def _updates(run: Run) -> float:
    config = run.manifest.config
    return config.updates_per_step * max(min(run.steps_left, run.job.goal - config.learning_starts), 0)


def _update_flops(config: Config, layout: RowLayout) -> float:
    """Counted in passes through each network: one forward, and two more where it is trained."""
    network = _weights([layout.features + layout.actions, *config.hidden, 1])
    reward_model = _weights([2 * layout.features + layout.actions, *config.reward_hidden, 1])
    critics, models = config.n_critics, TARGETS[config.target].models
    passes = 4 * critics + 1 + (3 + 2 * critics) / config.policy_delay
    passes += (critics if config.window > 1 else 0) + (5 if models == "reward-and-value" else 0)
    return 2 * config.batch_size * (passes * network + (0 if models == "none" else 4 * reward_model))


def _weights(sizes: Sequence[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))


def _probed_flops() -> float:
    matrix, times = np.ones((_PROBE_SIZE, _PROBE_SIZE), np.float32), []
    for _ in range(1000):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * _PROBE_SIZE**3 / float(np.median(times))
