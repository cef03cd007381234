"""`dropac train` and `dropac resume`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from dropac.checks import Count, checked
from dropac.cli.options import FLAT, LogFlags, LogOptions, Pairs, Settings, Switch, keyword_arguments, typed_flags
from dropac.errors import InputError

_DEFAULT_STEPS = 100_000


@dataclass(frozen=True)
class Setup:
    """Where the options, the environments and the first actions come from."""

    config: Annotated[Path | None, FLAT] = None
    """A TOML file of these options. Flags override it."""
    env_kwargs: Annotated[Pairs, FLAT] = ()
    """Arguments for the environment's constructor, each as NAME=VALUE."""
    env: Annotated[str | None, FLAT] = None
    """With --data: an environment that gives the action bounds and the evaluations."""
    eval_env: Annotated[str | None, FLAT] = None
    """The environment to evaluate on. By default, a second copy of ENV."""
    start: Annotated[str | None, tyro.conf.arg(name="from", prefix_name=False, metavar="POLICY")] = None
    """Start from this saved policy, with its settings. By default, in the environment that it was trained on."""
    warmup_policy: Annotated[str | None, FLAT, tyro.conf.arg(metavar="CONTROLLER")] = None
    """Begin as this controller, and depart from it slowly: module:function, or a saved policy."""


@dataclass(frozen=True)
class Train:
    """Train a policy, in an environment or from a log."""

    environment: tyro.conf.Positional[Annotated[str | None, tyro.conf.arg(metavar="ENV")]] = None
    """A Gymnasium id, or module:Id for your own."""
    data: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="LOG [LOG ...]")] = None
    """A log to learn from, in place of an environment: one or several files, a folder or a pattern."""
    steps: int | None = None
    """Transitions to learn from; with --data, updates. Unless set: 100,000, but with --data it stops by itself."""
    seeds: Annotated[tuple[int, ...], tyro.conf.arg(aliases=["--seed"])] = (0,)
    """One run for each. They are spread across the cores, or trained together on a GPU."""
    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    json: Switch = False
    """Print the result as one JSON object."""
    setup: Setup = field(default_factory=Setup)
    settings: Annotated[Settings, tyro.conf.arg(name="")] = field(default_factory=Settings)
    log_options: LogFlags = field(default_factory=LogOptions)

    def run(self, arguments: list[str]) -> None:
        from dropac.config import Config
        from dropac.inference.policy import load
        from dropac.studies.study import distinct_seeds

        options = self._options(arguments)
        env, eval_env, out, start, controller = (
            checked(name, options.pop(name, None), str | None)
            for name in ("env", "eval_env", "out", "from", "warmup_policy")
        )
        data, env = _data_and_env(options.pop("data", None), env)
        if controller and (data or start):
            raise InputError(
                "--warmup-policy has no effect with --data or --from, which have no warm-up. Leave it out."
            )
        if env is None and data is None and start is None:
            raise InputError("Name an environment or a log: dropac train Pendulum-v1, or dropac train --data log.csv")
        log_options = LogOptions.among(options)
        if data is None and log_options != LogOptions():
            raise InputError("The options for reading a log need --data.")
        steps = checked("steps", options.pop("steps", self.steps), Count | None)
        seeds = distinct_seeds(options.pop("seeds", self.seeds))
        saved = None if start is None else load(start)
        if saved is None:
            Config.from_options(options)

        from dropac.cli.seeds import NewRuns
        from dropac.envs.source import stored_id
        from dropac.runs.one_step import stops_by_itself, warn_of_steps
        from dropac.runs.run import MOST_UPDATES
        from dropac.runs.starting import UserObjects, require_networks

        if saved is not None:
            require_networks(saved)
            env = env if env or data else stored_id(saved.env_id)
        objects = UserObjects(env, eval_env, warmup_policy=controller)
        until_done = steps is None and data is not None
        planned = steps or (MOST_UPDATES if until_done else _DEFAULT_STEPS)
        runs = NewRuns(options, seeds, planned, objects, Path(out) if out else None, saved, until_done)
        runs.require_vacant()
        late_rewards = options.get("late_rewards", saved is not None and saved.config.late_rewards)
        log = None if data is None else log_options.read(data, late_rewards, like=saved, arguments=arguments)
        name = (Path(data[0]).stem.strip("*") or "log") if data else str(env)
        if log is not None and saved is None and stops_by_itself(log, options, runs.objects):
            if steps is None:
                return runs.train_until_done(name, log, self.json)
            warn_of_steps()
        return runs.train(name, log, self.json)

    def _options(self, arguments: list[str]) -> dict[str, Any]:
        """Returns the options in the TOML file, with the flags that the user typed on top."""
        from dropac.studies.study import read_toml

        if self.environment and self.setup.env not in (None, self.environment):
            raise InputError("ENV and --env name two environments. Give one. To evaluate on another, use --eval-env.")
        options = read_toml(self.setup.config) if self.setup.config else {}
        if options.keys() >= {"seed", "seeds"}:
            raise InputError(f"{self.setup.config} gives both seed and seeds. Keep one.")
        if "seed" in options:
            options["seeds"] = [options.pop("seed")]
        env_kwargs = checked("env_kwargs", options.get("env_kwargs", {}), dict)
        env_kwargs = env_kwargs | keyword_arguments(self.setup.env_kwargs)
        flags = typed_flags(self, [re.sub("^--seed(?=$|=)", "--seeds", argument) for argument in arguments])
        options |= {name: value for name, value in flags.items() if name not in ("config", "json", "env_kwargs")}
        options |= {name: str(value) for name, value in (("env", self.environment), ("out", self.out)) if value}
        options |= {"from": self.setup.start} if self.setup.start else {}
        return options | ({"env_kwargs": env_kwargs} if env_kwargs else {})


def _data_and_env(given: object, env: str | None) -> tuple[tuple[str, ...] | None, str | None]:
    """Returns the log's paths and the environment. In `--data LOG ENV`, the parser takes ENV for a second path."""
    data = checked("data", [given] if isinstance(given, str) else given, tuple[str, ...] | None)
    if data and len(data) > 1 and env is None:
        from dropac.data.logs.sources import may_name_logs

        if not may_name_logs(data[-1]):
            return data[:-1], data[-1]
    return data, env


@dataclass(frozen=True)
class Resume:
    """Go on with a run that was stopped, or extend one that finished."""

    folder: tyro.conf.Positional[Path]
    """The run folder, or one seed's folder in it."""
    env: str | None = None
    """Your own environment, named again: a saved file never causes an import."""
    steps: int | None = None
    """The new total of steps."""
    eval_env: str | None = None
    """Your own evaluation environment, named again."""
    warmup_policy: Annotated[str | None, tyro.conf.arg(metavar="CONTROLLER")] = None
    """The run's controller, named again."""
    online: Switch = False
    """Take a run from a log into the environment, keeping the log in its buffer."""
    eval_time_limit: int | None = None
    """Cut evaluation episodes after this many steps."""
    device: str | None = None
    """Where the update runs from now on: auto, cpu or cuda."""
    json: Switch = False
    """Print the result as one JSON object."""

    def run(self, arguments: list[str]) -> None:
        steps = checked("steps", self.steps, Count | None)

        from dropac.cli.seeds import finish_runs, planned_steps
        from dropac.runs.jobs import Job
        from dropac.runs.starting import UserObjects

        given = {"eval_time_limit": self.eval_time_limit, "device": self.device}
        changes = {name: value for name, value in given.items() if value is not None}
        objects = UserObjects(self.env, self.eval_env, warmup_policy=self.warmup_policy)
        jobs = [
            Job(folder, steps or planned, objects, changes, self.online)
            for folder, planned in planned_steps(self.folder).items()
        ]
        finish_runs(self.folder, jobs, self.json)
