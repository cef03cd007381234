"""Measures every critic target on one run. All of them meet the same pairs, windows, noise and data."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

from dropac.checks import Positive, Whole, checked
from dropac.data.replay import Replay
from dropac.diagnostics import measures
from dropac.diagnostics.learners import (
    TargetLearner,
    TargetLearners,
    fit_behaviour_policy,
    replay_of,
    stored_rows,
    target_names,
)
from dropac.diagnostics.reference import Pairs, Reference, find_reference
from dropac.diagnostics.results import Diagnosis, ReferenceFigures, TargetFigures, draw_picture
from dropac.diagnostics.simulator import Continuations, Simulator, open_restorable
from dropac.envs.source import EnvSource
from dropac.envs.stepping import Stepper
from dropac.errors import InputError
from dropac.inference.archive import require_new_file
from dropac.learner.devices import find_device, use_compilation_cache
from dropac.learner.state import LearnerState
from dropac.learner.targets import CriticTarget
from dropac.maths.streams import Purpose, stream
from dropac.runs.checkpoint import Snapshot, read_snapshot
from dropac.runs.folder import RunFolder

_MIN_BLOCKS = 3
_BUFFER_WINDOWS = 4096
_MAX_REDRAWN_ROWS = 100_000
_LARGE_GRADIENT_ERROR = 0.5
_LARGE_BOOTSTRAP = 0.1
_NEEDS_A_SIMULATOR = "Each target's bias, variance and MSE, the gradient's bias and cosine, and the bound on Q."

Progress = Callable[[str], None]


class Budget(NamedTuple):
    """How much work a diagnosis does. It counts steps and never seconds, so that a seed repeats the result."""

    states: int = 24
    continuations: int = 64
    """The windows drawn from each state-action pair."""
    rollout_steps: int = 150_000
    """For the reference, over all pairs."""
    refits: int = 4
    refit_rows: int = 4000
    refit_updates: int = 384
    model_updates: int = 1600

    @classmethod
    def of(cls, effort: float) -> "Budget":
        """More effort makes the same figures more precise. More states or longer refits would measure other ones."""
        usual = cls()
        least = cls(usual.states, 8, 1, 2, 256, 32, 64)
        scaled = cls(*(max(round(amount * effort), floor) for amount, floor in zip(usual, least, strict=True)))
        if effort <= 1:
            return scaled
        return scaled._replace(states=usual.states, refit_rows=usual.refit_rows, refit_updates=usual.refit_updates)


class _Samples(NamedTuple):
    """The data on which the targets are compared."""

    pairs: Pairs
    replays: list[Replay]
    """One for each refit, each with its own reward noise."""
    continuations: Continuations | None = None
    find_reference: Callable[[], Reference] | None = None
    """Called later, because its rollouts are slow and the refits need not wait for them."""


def diagnose(
    path: str | os.PathLike[str],
    env: EnvSource | None = None,
    *,
    targets: Sequence[str] | None = None,
    effort: float = 1.0,
    seed: int = 0,
    picture: str | os.PathLike[str] | None = None,
    custom_target: CriticTarget | None = None,
    progress: Progress = lambda text: None,
) -> Diagnosis:
    """Returns the bias and variance of each critic target, and of the policy gradient, at a run's checkpoint.

    Args:
        path: The folder that training wrote, or one seed's.
        env: The simulator: an id, a function or a spare instance. By default, the Gymnasium id that the run names.
        targets: The names of the targets to measure. By default, all.
        effort: Scales the number of rollouts and refits, and so the time and the precision.
        seed: Seeds the states, the rollouts and the noise.
        picture: A new PNG file in which to draw the result.
        custom_target: Your own target, if the run was trained with one.
        progress: Called with a line of text as each stage starts.
    """
    budget = Budget.of(checked("effort", effort, Positive))
    rng = stream(checked("seed", seed, Whole), Purpose.DIAGNOSIS, 0)
    if picture is not None:
        require_new_file(Path(picture))
    folder, *other_seeds = RunFolder.found_in(Path(path))
    if folder.manifest().config.late_rewards:
        raise InputError("diagnose compares targets on each step's reward, which a run with late_rewards never saw.")
    names = target_names(folder.manifest().config, targets)
    with _on_the_cpu():
        diagnosis = _diagnose_run(folder, _read_run(folder, custom_target), env, names, budget, rng, progress)
    if other_seeds:
        count = len(other_seeds) + 1
        diagnosis.notes.insert(0, f"{path} holds {count} seeds, and this is the first. For another, name its folder.")
    if picture is not None:
        draw_picture(diagnosis, Path(picture))
    return diagnosis


def _read_run(folder: RunFolder, target: CriticTarget | None) -> Snapshot:
    # Refits use a constant rate, so a run that had the user's own schedule does not need it again.
    run = read_snapshot(folder, target, optax.constant_schedule(folder.manifest().config.learning_rate))
    features = {
        "history, action_delay or smoothness": run.policy.history,
        "hindsight": run.config.hindsight,
        "action masks": run.policy.masked,
    }
    for feature in filter(features.get, features):
        raise InputError(
            f"diagnose cannot examine a run with {feature}: its figures would be of another policy or task. Compare "
            "targets by training with each, with dropac study."
        )
    if run.blocks < _MIN_BLOCKS:
        raise InputError(f"The run in {folder.path} has only just begun to learn. Train it further: dropac resume.")
    return run


def _diagnose_run(
    folder: RunFolder,
    run: Snapshot,
    env: EnvSource | None,
    names: list[str],
    budget: Budget,
    rng: np.random.Generator,
    progress: Progress,
) -> Diagnosis:
    manifest = folder.manifest()
    with open_restorable(manifest, run.spaces, env) as stepper:
        progress("Fitting the models that the run lacks")
        learners = TargetLearners(run, budget.model_updates)
        denoiser = learners.with_reward_model()
        targets = {name: learners[name] for name in names}
        # Equation 3.2 has a window of one row, but reads the action after it.
        window = max(2, *(target.learner.config.window for target in (denoiser, *targets.values())))
        missing = []
        if isinstance(stepper, str):
            missing.append(f"{_NEEDS_A_SIMULATOR} {stepper}")
            denoiser = learners.with_unseen_residuals(denoiser)
            samples = _samples_from_buffer(run, denoiser, budget, rng)
        else:
            progress("Stepping from restored states")
            samples = _samples_from_simulator(run, stepper, window, budget, rng)
        with _refitting(targets, samples.replays, budget.refit_updates) as refits:
            progress("Refitting the critics, and finding the reference")
            comparison = _Comparison(run, samples, window, rng)
            figures = {}
            for name, target in targets.items():
                progress(f"Measuring {name}")
                figures[name] = comparison.measure(target, refits[name].result())
    reference = comparison.reference and measures.reference_figures(run, samples.pairs, comparison.reference)
    own_windows = comparison.windows[: denoiser.learner.config.window]
    return Diagnosis(
        run=str(folder.path),
        env=env if isinstance(env, str) else manifest.env,
        algo=run.config.algo,
        target=run.config.target,
        noise=run.config.noise,
        steps=run.steps,
        targets=figures,
        reference=reference,
        reward_model=measures.reward_model_figures(denoiser, samples.continuations),
        effective_sample_size=measures.effective_sample_shares(run, own_windows),
        missing=missing + _not_measured(figures, run.config.gamma),
        notes=_notes(targets, reference),
    )


def _samples_from_simulator(
    run: Snapshot, stepper: Stepper, window: int, budget: Budget, rng: np.random.Generator
) -> _Samples:
    simulator = Simulator(stepper, run.learner, fit_behaviour_policy(run, budget.model_updates))
    first_seed, *refit_seeds = rng.integers(2**30, size=budget.refits + 1).tolist()
    saved_steps = set(rng.choice(budget.refit_rows, budget.states, replace=False).tolist())
    _, states = simulator.collect(first_seed, budget.refit_rows, saved_steps)
    pairs = Pairs.at(np.array([state.values for state in states]), run, rng)
    return _Samples(
        pairs,
        [simulator.collect(seed, budget.refit_rows)[0] for seed in refit_seeds],
        simulator.continuations(states, pairs.latents, budget.continuations, window, rng),
        partial(find_reference, run, simulator, states, pairs.latents, budget.rollout_steps, rng),
    )


def _samples_from_buffer(run: Snapshot, denoiser: TargetLearner, budget: Budget, rng: np.random.Generator) -> _Samples:
    """The reward noise is redrawn by a wild bootstrap: the noise's share of each residual takes a random sign."""
    layout = run.learner.layout
    pairs = Pairs.at(layout.unpack(run.replay.sample(rng, 1, 1, budget.states)[0, 0]).observation, run, rng)
    rows = stored_rows(run.replay)[-_MAX_REDRAWN_ROWS:]
    residuals = layout.unpack(rows).reward - denoiser.predicted_reward(rows)
    squared_error, noise = measures.held_out_error_and_noise(denoiser)
    noise_share = (noise / squared_error) ** 0.5 if squared_error else 0.0
    replays = [replay_of(layout, rows) for _ in range(budget.refits)]
    for replay in replays:
        replay.rows[:, layout.columns.reward] -= 2 * noise_share * residuals * rng.integers(2, size=len(rows))
    return _Samples(pairs, replays)


class _Comparison:
    """What every target is measured against."""

    def __init__(self, run: Snapshot, samples: _Samples, window: int, rng: np.random.Generator) -> None:
        self._run = run
        self._pairs = samples.pairs
        self._continuations = samples.continuations
        self.reference = samples.find_reference() if samples.find_reference else None
        # As many windows from the buffer as from the simulator, so that each target compiles only once.
        count = samples.continuations.clean_reward.size if samples.continuations else _BUFFER_WINDOWS
        self.windows = run.replay.sample(rng, 1, window, count)[0]
        layout = run.learner.layout
        self._noise = rng.standard_normal((2, window, count, 0 if layout.discrete else layout.actions), np.float32)
        self._own_gradient = measures.critic_gradients(run, self._pairs, [run.state])
        self._true_gradients = self.reference and measures.policy_gradients(run, self._pairs, self.reference.values)

    def measure(self, target: TargetLearner, refitted: list[LearnerState]) -> TargetFigures:
        frozen = measures.FrozenTarget(target, self._noise)
        gradients = measures.critic_gradients(self._run, self._pairs, refitted)
        figures = measures.gradient_figures(gradients, self._true_gradients, self._own_gradient)
        if self._continuations and self.reference:
            returns = frozen.returns(self._continuations.rows.reshape(self.windows.shape))
            figures |= measures.errors(self._continuations.by_draw(returns), self.reference.values)._asdict()
        return TargetFigures(
            eta=frozen.eta(self.windows),
            noise_gain=frozen.noise_gain(self.windows),
            trace_length=frozen.trace_length(self.windows),
            **figures,
        )


@contextmanager
def _refitting(
    targets: dict[str, TargetLearner], replays: list[Replay], updates: int
) -> Iterator[dict[str, Future[list[LearnerState]]]]:
    """Refits in another thread, while this one steps the environment, which may not work in any other."""

    def refit(target: TargetLearner) -> list[LearnerState]:
        with _on_the_cpu():
            return [target.refit(replay, updates) for replay in replays]

    pool = ThreadPoolExecutor(1)
    try:
        yield {name: pool.submit(refit, target) for name, target in targets.items()}
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    """The rollouts call a network once a step, which is slower on a GPU."""
    use_compilation_cache()
    with jax.default_device(find_device("cpu")), jax.enable_x64(False):
        yield


def _not_measured(figures: dict[str, TargetFigures], gamma: float) -> list[str]:
    missing = ["The bound on Q: there is none at γ = 1."] if gamma == 1 else []
    if names := [name for name, measured in figures.items() if measured.gradient_variance is None]:
        missing.append(f"The gradient under {', '.join(names)}: it is zero at these states, or a refit diverged.")
    return missing


def _notes(targets: dict[str, TargetLearner], reference: ReferenceFigures | None) -> list[str]:
    notes = []
    if names := [name for name, target in targets.items() if target.has_new_models]:
        notes.append(f"The run lacks the models of {', '.join(names)}, so they were fitted briefly on its buffer.")
    if reference and (reference.gradient_error or 0) > _LARGE_GRADIENT_ERROR:
        notes.append("The reference gradient is noisy, which pulls each cosine to 0 and bias to 1. Raise --effort.")
    if reference and reference.bootstrapped > _LARGE_BOOTSTRAP:
        notes.append("The rollouts were cut short and rely on the critic, so its bias is understated.")
    return notes
