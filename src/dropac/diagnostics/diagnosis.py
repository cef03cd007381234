"""Measures every critic target on one run."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from dropac.checks import Positive, Whole, checked
from dropac.data.replay import Replay
from dropac.diagnostics.budget import Budget
from dropac.diagnostics.evidence import Evidence, from_buffer, from_simulator, restorable
from dropac.diagnostics.gradient import gradient_figures, policy_gradients, relative_error
from dropac.diagnostics.picture import draw
from dropac.diagnostics.results import Diagnosis, ReferenceFigures, TargetFigures
from dropac.diagnostics.rewards import reward_model_figures
from dropac.diagnostics.sampling import errors, variance_of_mean
from dropac.diagnostics.variants import Variant, Variants, target_names
from dropac.diagnostics.windows import TargetProbe, effective_sample_sizes
from dropac.errors import InputError
from dropac.learner.devices import use_compilation_cache
from dropac.learner.state import LearnerState
from dropac.learner.targets import CriticTarget
from dropac.maths.streams import Purpose, stream
from dropac.runs.checkpoint import Snapshot, read_snapshot
from dropac.runs.folder import RunFolder

_BUFFER_WINDOWS = 4096
_DOUBTFUL_GRADIENT_ERROR, _MUCH_BOOTSTRAPPED = 0.5, 0.1
_NEEDS_A_SIMULATOR = "Each target's bias, variance and MSE, the gradient's bias and cosine, and the bound on Q."


def diagnose(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    targets: Sequence[str] | None = None,
    effort: float = 1.0,
    seed: int = 0,
    picture: str | os.PathLike[str] | None = None,
    custom_target: CriticTarget | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Diagnosis:
    """The bias and variance of each critic target, and of the policy gradient, at the checkpoint in `path`.

    `env` is an id, a function or a spare instance; unless given, it is the Gymnasium id that the run names.
    `effort` scales the number of rollouts and refits. `custom_target` is the one that the run trained with.
    """
    budget = Budget.of(checked("effort", effort, Positive))
    rng = stream(checked("seed", seed, Whole), Purpose.DIAGNOSIS, 0)
    folder, *others = RunFolder.found_in(Path(path))
    manifest = folder.manifest()
    names, loop = target_names(manifest.config, targets), _trained_loop(folder, custom_target)
    use_compilation_cache()
    with _on_the_cpu(), restorable(manifest, loop.spaces, env) as stepper:
        progress("Fitting the models that the run lacks")
        library = Variants(loop, budget.model_updates)
        denoiser, variants = library.with_reward_model(), {name: library[name] for name in names}
        # Equation 3.2 has a window of one row, but reads the action after it.
        window = max(2, *(variant.learner.config.window for variant in (denoiser, *variants.values())))
        if isinstance(stepper, str):
            denoiser = library.scored_on_unseen_rows(denoiser)
            evidence, missing = from_buffer(loop, denoiser, budget, rng), [f"{_NEEDS_A_SIMULATOR} {stepper}"]
        else:
            progress("Stepping from restored states")
            evidence, missing = from_simulator(loop, stepper, window, budget, rng), []
        with _refitting(variants, evidence.replays, budget.refit_updates) as refitted:
            progress("Refitting the critics, and finding the reference")
            bench, figures = _Bench(loop, evidence, window, rng), {}
            for name, variant in variants.items():
                progress(f"Measuring {name}")
                figures[name] = bench.measure(variant, refitted[name].result())
        reference = bench.reference_figures()
    notes = [f"{path} holds {len(others) + 1} seeds, and this is the first. Name another's folder for it."]
    diagnosis = Diagnosis(
        run=str(folder.path),
        env=env if isinstance(env, str) else manifest.env,
        algo=loop.config.algo,
        target=loop.config.target,
        noise=loop.config.noise,
        steps=loop.steps,
        targets=figures,
        reference=reference,
        reward_model=reward_model_figures(denoiser, evidence.continuations),
        effective_sample_size=effective_sample_sizes(loop, bench.buffered[: denoiser.learner.config.window]),
        missing=missing + _unmeasured(figures, loop.config.gamma),
        notes=notes * bool(others) + _caveats(variants, reference),
    )
    if picture is not None:
        draw(diagnosis, Path(picture))
    return diagnosis


def _trained_loop(folder: RunFolder, target: CriticTarget | None) -> Snapshot:
    # Refits run at a constant rate, so a run with a schedule of the user's own can do without it.
    loop = read_snapshot(folder, target, optax.constant_schedule(folder.manifest().config.learning_rate))
    if loop.blocks < 3:
        raise InputError(f"The run in {folder.path} has barely begun to learn. Train it further: dropac resume.")
    return loop


@contextmanager
def _refitting(
    variants: dict[str, Variant], replays: list[Replay], updates: int
) -> Iterator[dict[str, Future[list[LearnerState]]]]:
    """In another thread, while the environment, which may belong to this one, is rolled out."""

    def refit(variant: Variant) -> list[LearnerState]:
        with _on_the_cpu():
            return [variant.refit(variant.models.state, variant.models.scales, replay, updates) for replay in replays]

    pool = ThreadPoolExecutor(1)
    try:
        yield {name: pool.submit(refit, variant) for name, variant in variants.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _on_the_cpu() -> AbstractContextManager[Any]:
    """The rollouts call a network once a step, which an accelerator only slows."""
    return jax.default_device(jax.devices("cpu")[0])


class _Bench:
    """Every target meets the same pairs, windows, noise and data here."""

    def __init__(self, loop: Snapshot, evidence: Evidence, window: int, rng: np.random.Generator) -> None:
        self.loop, self.evidence, continuations = loop, evidence, evidence.continuations
        self.reference = reference = evidence.reference() if evidence.reference else None
        # As many from the buffer as from the simulator, so that each target compiles once.
        count = _BUFFER_WINDOWS if continuations is None else continuations.clean_reward.size
        self.buffered = loop.replay.sample(rng, 1, window, count)[0]
        self.noise = rng.standard_normal((2, window, count, loop.learner.layout.actions), np.float32)
        self.own_gradient = self._gradients([loop.state])
        self.reference_gradients = reference and policy_gradients(loop, evidence.pairs, reference.values)

    def measure(self, variant: Variant, refitted: list[LearnerState]) -> TargetFigures:
        probe, continuations, reference = TargetProbe(variant, self.noise), self.evidence.continuations, self.reference
        figures = gradient_figures(self._gradients(refitted), self.reference_gradients, self.own_gradient)
        if continuations and reference:
            returns = probe.returns(continuations.rows.reshape(self.buffered.shape))
            figures |= errors(continuations.by_draw(returns), reference.values)._asdict()
        buffered = self.buffered
        return TargetFigures(probe.eta(buffered), probe.noise_gain(buffered), probe.trace_length(buffered), **figures)

    def reference_figures(self) -> ReferenceFigures | None:
        if self.reference is None or self.reference_gradients is None:
            return None
        kind, values, bootstrapped = self.reference
        critic = errors(self.evidence.pairs.q(self.loop, self.loop.state.critics.target_params)[None], values)
        return ReferenceFigures(
            kind=kind,
            pairs=values[0].size,
            rollouts=len(values) if kind == "rollouts" else 0,
            mean=float(values.mean()),
            standard_error=float(np.sqrt(variance_of_mean(values).mean())),
            bootstrapped=bootstrapped,
            critic_bias=critic.bias,
            critic_rms_bias=critic.rms_bias,
            gradient_error=relative_error(self.reference_gradients),
        )

    def _gradients(self, states: list[LearnerState]) -> np.ndarray:
        climbed, pairs = self.loop.learner.rule.n_actor_critics, self.evidence.pairs
        values = [pairs.q(self.loop, state.critics.params[:climbed]) for state in states]
        return policy_gradients(self.loop, pairs, np.array(values))


def _unmeasured(figures: dict[str, TargetFigures], gamma: float) -> list[str]:
    missing = ["The bound on Q: there is none at γ = 1."] * (gamma == 1)
    if names := [name for name, measured in figures.items() if measured.gradient_variance is None]:
        missing.append(f"The gradient under {', '.join(names)}: it is zero at these states, or a refit diverged.")
    return missing


def _caveats(variants: dict[str, Variant], reference: ReferenceFigures | None) -> list[str]:
    notes = []
    if fitted := [name for name, variant in variants.items() if variant.models.fitted_here]:
        notes.append(f"The run lacks the models of {', '.join(fitted)}, so they were fitted briefly on its buffer.")
    if reference and (reference.gradient_error or 0) > _DOUBTFUL_GRADIENT_ERROR:
        notes.append("The reference gradient is noisy, which pulls each cosine to 0 and bias to 1. Raise --effort.")
    if reference and reference.bootstrapped > _MUCH_BOOTSTRAPPED:
        notes.append("The rollouts were cut early and lean on the critic, so its bias is understated.")
    return notes
