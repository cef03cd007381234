"""The commands that take a trained policy: `dropac evaluate`, `collect`, `export` and `diagnose`."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from dropac.checks import Count, Whole, checked
from dropac.cli.options import Pairs, Switch, keyword_arguments
from dropac.cli.output import number, print_result, say, table, with_interval
from dropac.errors import DropacError, InputError

if TYPE_CHECKING:
    from dropac.diagnostics.results import Diagnosis, ReferenceFigures, RewardModelFigures
    from dropac.envs.stepping import Stepper
    from dropac.inference.policy import Policy

_TARGET_COLUMNS = {
    "bias": "bias",
    "bias_error": "± s.e.",
    "rms_bias": "RMS bias",
    "variance": "variance",
    "mse": "MSE",
    "eta": "η",
    "noise_gain": "noise gain",
    "trace_length": "trace",
}
_GRADIENT_COLUMNS = {"gradient_bias": "bias", "gradient_cosine": "cosine", "gradient_variance": "variance"}


@dataclass(frozen=True)
class Rollouts:
    """The options of every command that runs a saved policy."""

    policy: tyro.conf.Positional[Path]
    """A policy file, or a folder that holds exactly one."""
    env: str | None = None
    """By default, the Gymnasium environment that the policy was trained on. Your own must be named again."""
    env_kwargs: Pairs = ()
    """Arguments for the environment's constructor, each as NAME=VALUE, on top of those it was trained with."""
    episodes: int = 10
    """Episodes to play."""
    seed: int = 0
    """Seeds the environment, and the sampling of actions."""
    noise: str | None = None
    """Corrupt rewards on purpose, as KIND:LEVEL."""
    eval_time_limit: int | None = None
    """Cut episodes after this many steps."""
    json: Switch = False
    """Print the result as one JSON object."""

    def environment(self, policy: "Policy | None", **kwargs: str) -> AbstractContextManager["Stepper | None"]:
        """Opens the environment, with the constructor's arguments that the policy was trained with."""
        from dropac.envs.source import opened_for_evaluation, stored_id

        for name, kind in (("episodes", Count), ("seed", Whole), ("eval_time_limit", Count | None)):
            checked(name, getattr(self, name), kind)
        env = self.env or stored_id(policy.env_id if policy else None)
        trained_with = policy.env_kwargs_for(env) if policy else {}
        limit = self.eval_time_limit or (policy.config.eval_time_limit if policy else None)
        return opened_for_evaluation(env, trained_with | keyword_arguments(self.env_kwargs) | kwargs, self.noise, limit)


@dataclass(frozen=True)
class Evaluate(Rollouts):
    """Score a saved policy by running it."""

    stochastic: Switch = False
    """Sample actions, in place of the deterministic ones."""
    video: Path | None = None
    """Record the first episode, as .mp4 or .gif."""

    def run(self, arguments: list[str]) -> None:
        from dropac.inference.policy import load
        from dropac.runs.sinks import video
        from dropac.runs.summary import outcomes_in_words
        from dropac.training.rollouts import evaluate

        if self.video:
            _check_destination(self.video, ".mp4", ".gif")
        policy = load(self.policy)
        rendered = {"render_mode": "rgb_array"} if self.video else {}
        with self.environment(policy, **rendered) as stepper:
            assert stepper is not None
            with video(self.video, stepper.envs[0]) if self.video else nullcontext() as watch:
                result = evaluate(policy, stepper, self.episodes, self.seed, self.stochastic, watch)
        words = [
            f"Mean return over {self.episodes} episodes: {with_interval(result['mean'], result['interval'])}",
            outcomes_in_words(result),
            f"With the added noise: {number(result['observed_mean'])}" if self.noise else None,
            f"Video: {self.video}" if self.video else None,
        ]
        print_result(result, words, self.json)


@dataclass(frozen=True, kw_only=True)
class Collect(Rollouts):
    """Record a log of a policy's actions and their propensities. POLICY may be `uniform` or module:function."""

    out: Path
    """The log to write: .csv, .parquet or .jsonl."""
    explore: float = 0.0
    """The probability of a uniformly random action, in place of the policy's. For a function with continuous actions,
    the standard deviation of added noise, as a share of half their range."""

    def run(self, arguments: list[str]) -> None:
        from dropac.data.logs.write import check_destination, write_log
        from dropac.inference.policy import Policy
        from dropac.runs.collect import record, resolved_policy

        check_destination(self.out)
        policy = resolved_policy(self.policy)
        saved = policy if isinstance(policy, Policy) else None
        if saved is None and self.env is None:
            raise InputError("Name the environment to act in, with --env.")
        with self.environment(saved) as stepper:
            assert stepper is not None
            log = record(policy, stepper, self.episodes, self.seed, self.explore)
        write_log(log, self.out)
        mean = float(log.returns().mean())
        words = f"Wrote {len(log):,} steps of {log.n_episodes:,} episodes to {self.out}. Mean return: {number(mean)}"
        result = {"out": str(self.out), "steps": len(log), "episodes": log.n_episodes, "mean": mean}
        is_known = log.log_propensities is not None
        advice = None if is_known else "The log has no propensities. For ones that ope can rely on, give --explore."
        print_result(result | {"propensities": is_known}, [words, advice], self.json)


@dataclass(frozen=True)
class Export:
    """Write a policy as an ONNX model, from raw observations to actions in the environment's units."""

    policy: tyro.conf.Positional[Path]
    """A policy file, or a folder that holds exactly one."""
    file: tyro.conf.Positional[Path]
    """The .onnx file to write."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.inference.export import export_onnx, input_ports
        from dropac.inference.policy import load

        _check_destination(self.file, ".onnx")
        policy = load(self.policy)
        export_onnx(policy, self.file)
        inputs = [port.name for port in input_ports(policy)]
        outputs = "Outputs: action, next_state" if policy.history else "Output: action"
        words = f"Wrote {self.file}. Inputs: {', '.join(inputs)}. {outputs}."
        print_result({"file": str(self.file), "inputs": inputs, "output": "action"}, [words], self.json)


@dataclass(frozen=True)
class Diagnose:
    """Measure what each critic target does to bias and variance, on a run's own task."""

    dir: tyro.conf.Positional[Path]
    """The folder that training wrote, or one seed's."""
    env: str | None = None
    """Unless set, the Gymnasium environment that the run was trained on. Your own must be named again."""
    targets: tuple[str, ...] = ()
    """Measure only these targets."""
    effort: float = 1.0
    """Scales the number of rollouts and refits, and so the time and the precision."""
    seed: int = 0
    """Seeds the states, the rollouts and the noise."""
    picture: Path | None = None
    """A new PNG file to write. Unless set, diagnosis.png in the seed's folder, then diagnosis-2.png, and so on."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        from dropac.diagnostics import diagnose

        found = diagnose(
            self.dir,
            self.env,
            targets=self.targets,
            effort=self.effort,
            seed=self.seed,
            picture=self.picture,
            progress=say,
        )
        picture = self.picture or _draw_in_run_folder(found)
        words = [
            found.title,
            _reference_in_words(found.reference) if found.reference else None,
            _figures_table(found, "critic target", _TARGET_COLUMNS),
            _figures_table(found, "policy gradient", _GRADIENT_COLUMNS),
            _reward_model_in_words(found.reward_model),
            _sample_size_in_words(found.effective_sample_size),
            *(f"Not measured: {text}" for text in found.missing),
            *found.notes,
            f"Picture: {picture}" if picture else None,
        ]
        print_result(found.to_json() | {"picture": picture and str(picture)}, words, self.json)


def _check_destination(path: Path, *suffixes: str) -> None:
    from dropac.inference.archive import require_new_file

    if path.suffix.lower() not in suffixes:
        raise InputError(f"The file to write must end in {' or '.join(suffixes)}, unlike {path}.")
    require_new_file(path)


def _draw_in_run_folder(found: "Diagnosis") -> Path | None:
    """Returns the new picture's path, or None if the folder is read-only or full. The figures are still printed."""
    from dropac.diagnostics.results import draw_picture
    from dropac.inference.archive import unused_path

    path = unused_path(Path(found.run, "diagnosis.png"))
    try:
        draw_picture(found, path)
    except DropacError as error:
        warnings.warn(str(error), stacklevel=1)
        return None
    return path


def _figures_table(found: "Diagnosis", title: str, columns: dict[str, str]) -> str | None:
    """Returns a row for each target, with those of the `columns` that were measured for any."""
    figures = {name: vars(each) for name, each in found.targets.items()}
    shown = [column for column in columns if any(each[column] is not None for each in figures.values())]
    rows = [
        [name, *("-" if each[column] is None else number(each[column]) for column in shown)]
        for name, each in figures.items()
    ]
    return table(rows, [title, *(columns[column] for column in shown)]) + "\n" if shown else None


def _reference_in_words(reference: "ReferenceFigures") -> str:
    return (
        f"Reference: Q at {reference.pairs} state-action pairs, mean {number(reference.mean)}; {reference.source}.\n"
        f"The critic itself has bias {number(reference.critic_bias)} and RMS bias "
        f"{number(reference.critic_rms_bias)}, which every target inherits in part.\n"
    )


def _reward_model_in_words(model: "RewardModelFigures") -> str:
    words = (
        f"Reward model: held-out RMS error {number(model.held_out_rmse)}; "
        f"noise {number(model.noise_std)}, misfit {number(model.misfit_rms)}."
    )
    if model.q_bound is None or model.largest_misfit is None:
        return words
    return (
        f"{words}\nIts largest misfit at the pairs, {number(model.largest_misfit)}, "
        f"can move Q by up to {number(model.q_bound)} at η = {model.eta:.2f}."
    )


def _sample_size_in_words(shares: dict[str, float | None]) -> str:
    known = [f"{share:.1%} over a {span}" for span, share in shares.items() if share is not None]
    return f"Effective sample size of the buffer: {', '.join(known) or 'unknown, as its actions have no densities'}."
