"""Reports an agent's progress as Stable-Baselines3 does: a logger, summaries of episodes, and TensorBoard folders."""

import glob
import numbers
import statistics
import sys
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dropac.agents.keywords import FilePath
from dropac.envs.stepping import Info
from dropac.runs.run import Run
from dropac.runs.sinks import Watcher, progress_bars, tensorboard
from dropac.runs.summary import denoising_in_words
from dropac.training.loop import Record

Excluded = str | tuple[str, ...] | None
"""The outputs that a value is kept from: `stdout`, `tensorboard` or `metrics`."""


class AnyLogger(Protocol):
    """Our `Logger`, or one of Stable-Baselines3's."""

    def record(self, key: str, value: Any, exclude: Excluded = None) -> None: ...

    def dump(self, step: int = 0) -> None: ...


class Logger:
    """Takes the numbers that callbacks record. They join the run's metrics at once, and are shown at each `dump`."""

    def __init__(self) -> None:
        self.name_to_value: dict[str, Any] = defaultdict(float)
        self.verbose = False
        self.write_events: Watcher | None = None
        self.folder: Path | None = None
        self._counts: dict[str, int] = defaultdict(int)
        self._unshown: dict[str, Excluded] = {}
        self._for_metrics: dict[str, float] = {}

    def record(self, key: str, value: Any, exclude: Excluded = None) -> None:
        """Records `value` under the name `key`, for all outputs but those in `exclude`."""
        self.name_to_value[key] = value
        if not isinstance(value, numbers.Real):
            warnings.warn(
                f"{key!r} is not logged, because it is not a number. For text, images and figures, give set_logger "
                "one of Stable-Baselines3's loggers.",
                stacklevel=2,
            )
            return
        self._unshown[key] = exclude
        if "metrics" not in (exclude or ()):
            self._for_metrics[key] = float(value)

    def record_mean(self, key: str, value: float | None, exclude: Excluded = None) -> None:
        """As `record`, but keeps the mean of the values given since the last `dump`."""
        if value is not None:
            self._counts[key] += 1
            mean = self.name_to_value[key]
            self.record(key, mean + (value - mean) / self._counts[key], exclude)

    def dump(self, step: int = 0) -> None:
        """Prints the values recorded since the last dump, if verbose, and writes them for TensorBoard at `step`."""
        if self.verbose and (shown := self._values_for("stdout")):
            self.info("  ".join(f"{key} {value:.6g}" for key, value in shown.items()))
        if self.write_events is not None:
            for key, value in self._values_for("tensorboard").items():
                kind, _, name = key.rpartition("/")
                self.write_events([{"kind": kind or "callback", name: value, "step": step}])
        self._unshown.clear()
        self._counts.clear()

    def info(self, *words: object) -> None:
        """Prints `words` on standard error, if verbose."""
        if self.verbose:
            print(*words, file=sys.stderr)

    log = info

    def get_dir(self) -> str | None:
        """Returns the TensorBoard folder of the latest `learn`, if it had one."""
        return None if self.folder is None else str(self.folder)

    def take_metrics(self) -> dict[str, float]:
        """Returns the values for the run's metrics that were recorded since the last call."""
        values = self._for_metrics
        self._for_metrics = {}
        return values

    def _values_for(self, output: str) -> dict[str, float]:
        keys = [key for key, exclude in self._unshown.items() if output not in (exclude or ())]
        return {key: float(self.name_to_value[key]) for key in keys}


class Display(NamedTuple):
    """What one call of `learn` shows. `Agent.learn` describes the options."""

    name: str
    log_interval: int | None
    verbose: bool
    progress_bar: bool
    tensorboard_log: FilePath | None
    continue_tensorboard: bool


class Reporter:
    """Counts an agent's steps and episodes as Stable-Baselines3 does, and reports them while it learns."""

    def __init__(self, window: int) -> None:
        self.own_logger = Logger()
        self.logger: AnyLogger = self.own_logger
        self.step_offset = 0
        """`num_timesteps` less the run's own count of steps, which never starts again and knows of no earlier run."""
        self.episode_infos: deque[dict[str, float]] = deque(maxlen=window)
        self._successes: deque[bool] = deque(maxlen=window)
        self._episodes = 0
        self._folders: dict[Path, Path] = {}
        self._first_step = 0
        self._start_time = time.monotonic()

    def restart(self, run: Run) -> None:
        """Counts from 0 again, and takes new TensorBoard folders."""
        self.step_offset = -run.steps
        self._episodes = 0
        self.episode_infos.clear()
        self._successes.clear()
        self._folders.clear()

    @contextmanager
    def reporting(self, run: Run, goal: int, display: Display) -> Iterator[list[Watcher]]:
        """Yields the watchers that show `run` while it trains to the step `goal`."""
        with ExitStack() as stack:
            watchers = []
            if display.tensorboard_log is not None:
                stem = Path(display.tensorboard_log) / display.name
                watchers.append(stack.enter_context(self._tensorboard(stem, display.continue_tensorboard)))
            watchers.append(stack.enter_context(self._summaries(run, display.log_interval, display.verbose)))
            if display.progress_bar:
                watchers.append(stack.enter_context(_progress_bar(display.name, run, goal)))
            yield watchers
        if display.progress_bar and (words := denoising_in_words(**run.loop.denoising())):  # type: ignore[arg-type]
            print(words, file=sys.stderr)

    def dump(self, step: int) -> None:
        """Sends a summary to the logger's outputs, under Stable-Baselines3's names. `step` is `num_timesteps`."""
        seconds = max(time.monotonic() - self._start_time, 1e-9)
        self.logger.record("time/total_timesteps", step, ("metrics", "tensorboard"))
        self.logger.record("time/episodes", self._episodes, ("metrics", "tensorboard"))
        self.logger.record("time/fps", int((step - self._first_step) / seconds), "metrics")
        series: dict[str, Sequence[float]] = {
            "rollout/ep_rew_mean": [info["r"] for info in self.episode_infos],
            "rollout/ep_len_mean": [info["l"] for info in self.episode_infos],
            "rollout/success_rate": self._successes,
        }
        for key, values in series.items():
            if values:
                self.logger.record(key, statistics.fmean(values), "metrics")
        self.logger.dump(step)

    @contextmanager
    def _tensorboard(self, stem: Path, continue_latest: bool) -> Iterator[Watcher]:
        """Yields a watcher that writes the run's records into the folder `stem_N`. The logger's dumps go there too."""
        if stem not in self._folders:
            self._folders[stem] = _numbered_folder(stem, continue_latest)
        self.own_logger.folder = self._folders[stem]
        with tensorboard(self._folders[stem], 0) as write:

            def watch(records: list[Record]) -> None:
                own = [record for record in records if record["kind"] != "callback"]
                write([record | {"step": record["step"] + self.step_offset} for record in own])

            self.own_logger.write_events = write
            try:
                yield watch
            finally:
                self.own_logger.write_events = None

    @contextmanager
    def _summaries(self, run: Run, interval: int | None, verbose: bool) -> Iterator[Watcher]:
        """Yields a watcher that keeps the latest episodes, and dumps a summary after every `interval` of them."""
        self.own_logger.verbose = verbose
        self._first_step = run.steps + self.step_offset
        self._start_time = time.monotonic()
        shown = verbose or self.own_logger.write_events is not None or self.logger is not self.own_logger

        def watch(records: list[Record]) -> None:
            if records:
                episodes_before = self._episodes
                self._take(records, run)
                if shown and interval and self._episodes // interval > episodes_before // interval:
                    self.dump(run.steps + self.step_offset)

        yield watch
        # What callbacks have recorded since the last summary would otherwise be lost.
        self.own_logger.dump(run.steps + self.step_offset)

    def _take(self, records: list[Record], run: Run) -> None:
        for info in last_infos(records, run).values():
            self._episodes += 1
            self.episode_infos.append(info["episode"])
        # Our own outputs get these as records.
        exclude = ("metrics", "stdout", "tensorboard") if self.logger is self.own_logger else None
        for record in records:
            if record["kind"] == "episode" and record["success"] is not None:
                self._successes.append(record["success"])
            if record["kind"] in ("train", "eval"):
                for name, value in record.items():
                    if isinstance(value, float):
                        self.logger.record(f"{record['kind']}/{name}", value, exclude)


def last_infos(records: list[Record], run: Run) -> dict[int, Info]:
    """Returns, by environment, the last info of each episode in `records`, with the entries that `Monitor` adds."""
    episodes = [record for record in records if record["kind"] == "episode"]
    transitions = run.collector.episodes.last_transitions if episodes and run.collector else []
    ended = [(index, last) for index, last in enumerate(transitions) if last and (last.terminated or last.truncated)]
    return {
        index: {
            "episode": {"r": episode["observed_return"], "l": episode["length"]},
            "TimeLimit.truncated": not last.terminated,
            **last.info,
        }
        for episode, (index, last) in zip(episodes, ended, strict=True)
    }


@contextmanager
def _progress_bar(name: str, run: Run, goal: int) -> Iterator[Watcher]:
    """Yields a watcher that shows the progress of `run` towards the step `goal`."""
    with progress_bars({name: goal}) as show:

        def watch(records: list[Record]) -> None:
            for record in records:
                show(name, record)

        yield watch
        show(name, {"kind": "end", "step": run.steps})


def _numbered_folder(stem: Path, continue_latest: bool) -> Path:
    """Makes the folder `stem_N` with the next free N; or, with `continue_latest`, returns the last that exists."""
    suffixes = [path.name.removeprefix(f"{stem.name}_") for path in stem.parent.glob(f"{glob.escape(stem.name)}_*")]
    number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    if number and continue_latest:
        return Path(f"{stem}_{number}")
    stem.parent.mkdir(parents=True, exist_ok=True)
    while True:
        number += 1
        # Another process may take the same number at the same moment.
        with suppress(FileExistsError):
            Path(f"{stem}_{number}").mkdir()
            return Path(f"{stem}_{number}")
