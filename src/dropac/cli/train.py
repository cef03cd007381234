"""`dropac train` and `dropac resume`."""

import itertools
import re
import shutil
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from dropac.checks import Count, Whole, checked
from dropac.cli.log_options import LogFlags, LogOptions
from dropac.cli.options import Settings, Switch, keyword_arguments, typed_flags
from dropac.config import Config
from dropac.errors import InputError
from dropac.studies.spelling import read_toml

_PLACES = ("env", "eval_env", "data", "out")


@dataclass(frozen=True)
class Train:
    """Train a policy, in an environment or from a log."""

    environment: tyro.conf.Positional[Annotated[str | None, tyro.conf.arg(metavar="ENV")]] = None
    """A Gymnasium id, or module:Id for your own."""
    data: str | None = None
    """A log to learn from, in place of an environment."""
    env: str | None = None
    """With --data: an environment that gives the action bounds and the evaluations."""
    steps: int = 100_000
    """Transitions to learn from; with --data, updates."""
    seeds: Annotated[tuple[int, ...], tyro.conf.arg(aliases=["--seed"])] = (0,)
    """One run for each, spread across the cores or trained together on a GPU."""
    out: Path | None = None
    """The run folder. Unless set, a new one under runs/."""
    config: Path | None = None
    """A TOML file of these options, which flags override."""
    env_kwargs: tuple[str, ...] = ()
    """Arguments for the environment's constructor, each as NAME=VALUE."""
    eval_env: str | None = None
    """The environment to evaluate on, if not a second copy of ENV."""
    json: Switch = False
    """Print the result as one JSON object."""
    settings: Annotated[Settings, tyro.conf.arg(name="")] = field(default_factory=Settings)

    log_options: LogFlags = field(default_factory=LogOptions)

    def run(self, arguments: list[str]) -> None:
        options = self._options(arguments)
        env, eval_env, data, out = (checked(name, options.pop(name, None), str | None) for name in _PLACES)
        if env is None and data is None:
            raise InputError("Name an environment or a log: dropac train Pendulum-v1, or dropac train --data log.csv")
        log_options = LogOptions.among(options)
        if data is None and log_options != LogOptions():
            raise InputError("The options for reading a log need --data.")
        steps = checked("steps", options.pop("steps", self.steps), Count)
        seeds = checked("seeds", options.pop("seeds", self.seeds), tuple[Whole, ...])
        if len(set(seeds)) < len(seeds):
            raise InputError("Each seed may be given once only.")
        Config.from_options(options)

        from dropac.cli.seeds import finish_runs
        from dropac.runs.folder import RunFolder
        from dropac.runs.jobs import Job
        from dropac.runs.session import UserObjects

        for seed in seeds if out else ():
            RunFolder.vacant(Path(out), seed)
        code, log = UserObjects(env, eval_env), None if data is None else log_options.read(data)
        out = _make_folders(out, Path(data).stem if data else env, seeds, steps, options, code, log)
        folders = [RunFolder(out / f"seed-{seed}") for seed in seeds]
        try:
            finish_runs(out, [Job(folder, steps, code) for folder in folders], self.json)
        except Exception:
            # A run that failed before any seed recorded anything must not stand in the way of the corrected command.
            for folder in folders if all(map(RunFolder.is_unused, folders)) else ():
                shutil.rmtree(folder.path)
            raise

    def _options(self, arguments: list[str]) -> dict[str, Any]:
        options = read_toml(self.config) if self.config else {}
        if "seed" in options:
            options["seeds"] = [options.pop("seed")]
        flags = typed_flags(self, [re.sub("^--seed(?=$|=)", "--seeds", argument) for argument in arguments])
        own = {name: value for name, value in flags.items() if name not in ("config", "json", "env_kwargs")}
        from_file = checked("env_kwargs", options.get("env_kwargs", {}), dict)
        options |= typed_flags(self.settings, arguments) | typed_flags(self.log_options, arguments) | own
        options |= {name: str(value) for name, value in (("env", self.environment), ("out", self.out)) if value}
        return options | {"env_kwargs": from_file | keyword_arguments(self.env_kwargs)}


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

        from dropac.cli.seeds import finish_runs
        from dropac.runs.folder import RunFolder
        from dropac.runs.jobs import Job
        from dropac.runs.session import UserObjects

        given = {"eval_time_limit": self.eval_time_limit, "device": self.device}
        changes = {name: value for name, value in given.items() if value is not None}
        code, folders = UserObjects(self.env, self.eval_env), RunFolder.found_in(self.folder)
        jobs = [Job(folder, steps or folder.manifest().steps, code, changes, self.online) for folder in folders]
        finish_runs(self.folder, jobs, self.json)


def _make_folders(
    out: str | None, name: str, seeds: tuple[int, ...], steps: int, options: dict[str, Any], code: Any, log: Any
) -> Path:
    """Every seed's folder is made first, so that `resume` finishes them all wherever training is stopped."""
    from dropac.runs.folder import RunFolder
    from dropac.runs.session import Session

    root = Path(out) if out else None
    # An online run starts from its manifest alone, so only the first needs a session to check it.
    with_session, copied = (seeds[:1], seeds[1:]) if log is None else (seeds, ())
    for seed in with_session:
        seeded = options | {"seed": seed}
        with closing(Session.online(seeded, code) if log is None else Session.offline(seeded, code, log)) as session:
            root = root or _unused_folder(name, session.config)
            session.record_into(root, steps)
            manifest = session.manifest()
    assert root is not None
    for seed in copied:
        RunFolder.vacant(root, seed).create(replace(manifest, config=replace(manifest.config, seed=seed)))
    return root


def _unused_folder(env: str, config: Config) -> Path:
    name = re.sub(r"[^\w.-]", "-", f"{env}-{config.algo}-{config.target}")
    paths = (Path("runs") / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(path for path in paths if not path.exists())
