"""Trains a study's unfinished runs behind one progress bar, and estimates how long that will take.

The estimate counts each run's work, and prices it with a short timing of this machine.
"""

import itertools
import timeit
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.executors import local_executor
from dropac.executors.executor import Executor
from dropac.executors.populations import PopulationExecutor
from dropac.executors.ray import RayExecutor, connect
from dropac.learner.learner import TARGETS
from dropac.learner.population import program_of
from dropac.runs.jobs import Outcome
from dropac.runs.sinks import progress_bars
from dropac.studies.plan import Run
from dropac.training.loop import Record

_START_SECONDS = 3.0
"""To open a run, compile its update and save it."""
_EPISODE_STEPS = 1000
"""The assumed length of an evaluation episode."""
_PROBE_SIZE = 64
"""A matrix this small keeps BLAS on one core, as each run is."""

# Measured on an EPYC.
_CPU_RATE_FACTOR = 1.4
"""The update's rate of arithmetic divided by the probe's: 1.2 at 2×128 units, and 1.8 at 2×256."""
_CPU_STEP_SECONDS = 130e-6
"""To act, store and sample."""

# Measured on a Xeon that fed an H100.
_GPU_ENV_FACTOR = 1.7
"""How much slower an environment steps when it shares its core with many others."""
_GPU_STEP_SECONDS = 170e-6
"""What each step of a member costs its core, besides the environment."""
_GPU_UPDATE_SECONDS = 0.3e-3
"""One update of all the members of one population."""


@contextmanager
def open_executor(runs: Sequence[Run], ray_address: str | None) -> Iterator[Executor]:
    """Yields the executor for `runs`: the Ray cluster at `ray_address`, or else this machine. Writes nothing."""
    jobs = [run.job for run in runs]
    devices = [run.manifest.config.device for run in runs]
    if ray_address is None:
        yield local_executor(jobs, devices)
    else:
        with connect(ray_address) as ray:
            yield RayExecutor(jobs, devices, ray)


def execute(runs: Sequence[Run], executor: Executor) -> list[Outcome]:
    """Creates the folders of `runs`, has their `executor` train them, and returns the outcome of each."""
    for run in runs:
        run.prepare()
    label = f"{len(runs)} runs" if len(runs) > 1 else "1 run"
    new_steps = np.zeros(len(runs), int)
    with progress_bars({label: sum(run.steps_left for run in runs)}) as show:

        def on_progress(index: int, record: Record) -> None:
            # A run that restarts from its checkpoint must not move the bar back.
            run = runs[index]
            new_steps[index] = min(max(record["step"] - run.steps_done, new_steps[index]), run.steps_left)
            show(label, {"kind": "study", "step": int(new_steps.sum())})

        return executor.run(on_progress)


def estimate_seconds(runs: Sequence[Run], executor: Executor) -> float:
    """Returns roughly how long `executor` will take to finish `runs`, if its cores are free."""
    estimate = seconds_on_gpu if isinstance(executor, PopulationExecutor) else seconds_on_cpu
    return estimate(runs, executor.slots)


def seconds_on_cpu(runs: Sequence[Run], cores: int) -> float:
    """Returns the estimate for runs that each take one of `cores`."""
    flops_per_second = _CPU_RATE_FACTOR * _measure_flops_per_second()
    seconds = [
        _START_SECONDS
        + _env_steps(run) * (run.task.step_seconds + _CPU_STEP_SECONDS)
        + _updates(run) * _update_flops(run.manifest.config, run.task.layout) / flops_per_second
        for run in runs
    ]
    return max(sum(seconds) / cores, *seconds)


def seconds_on_gpu(runs: Sequence[Run], cores: int) -> float:
    """Returns the estimate for populations. `cores` step environments while the GPU updates, so the slower counts."""
    stepping = [_env_steps(run) * (_GPU_ENV_FACTOR * run.task.step_seconds + _GPU_STEP_SECONDS) for run in runs]
    updates: dict[Hashable, float] = defaultdict(float)
    for run in runs:
        program = program_of(run.manifest.config, run.task.layout)
        updates[program] = max(updates[program], _updates(run))
    updating = _GPU_UPDATE_SECONDS * sum(updates.values())
    return _START_SECONDS * len(updates) + max(sum(stepping) / cores, *stepping, updating)


def duration_in_words(seconds: float) -> str:
    """Returns `seconds` in the largest unit that gives at least 2, such as "90 minutes"."""
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _env_steps(run: Run) -> float:
    """Returns the steps that are left, including those of evaluations."""
    config = run.manifest.config
    evaluations = run.steps_left // config.eval_every if config.eval_every else 0
    episodes = evaluations * config.eval_episodes + run.job.final_episodes
    evaluating = (
        episodes * (config.eval_time_limit or _EPISODE_STEPS) if run.manifest.env or run.manifest.eval_env else 0
    )
    return evaluating + (0 if run.manifest.from_log else run.steps_left)


def _updates(run: Run) -> float:
    config = run.manifest.config
    if run.manifest.from_log:
        return run.steps_left
    learning_steps = min(run.steps_left, run.job.goal - config.learning_starts)
    return config.updates_per_step * max(learning_steps, 0)


def _update_flops(config: Config, layout: RowLayout) -> float:
    """Counts passes through each network: one forward, and two more where it is trained."""
    network = _weight_count([layout.features + layout.actions, *config.hidden, 1])
    reward_model = _weight_count([2 * layout.features + layout.actions, *config.reward_hidden, 1])
    models = TARGETS[config.target].models
    critic_passes = 4 * config.n_critics + 1 + (config.n_critics if config.window > 1 else 0)
    actor_passes = (3 + 2 * config.n_critics) / config.policy_delay
    value_passes = 5 if models == "reward-and-value" else 0
    reward_passes = 0 if models == "none" else 4
    weights_used = (critic_passes + actor_passes + value_passes) * network + reward_passes * reward_model
    return 2 * config.batch_size * weights_used


def _weight_count(sizes: Sequence[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))


def _measure_flops_per_second() -> float:
    matrix = np.ones((_PROBE_SIZE, _PROBE_SIZE), np.float32)
    seconds = timeit.repeat(lambda: matrix @ matrix, repeat=1000, number=1)
    return 2 * _PROBE_SIZE**3 / float(np.median(seconds))
