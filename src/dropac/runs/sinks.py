"""What shows a run besides its own files: progress bars, TensorBoard and video."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dropac.errors import InputError, import_extra

if TYPE_CHECKING:
    import gymnasium as gym
    import numpy as np

    from dropac.training.loop import Record
    from dropac.training.rollouts import Episodes

Watcher = Callable[[list["Record"]], bool | None]
"""Called after every step and evaluation with the records that it gave. Returning False ends training."""


@contextmanager
def progress_bars(goals: dict[str, int]) -> Iterator[Callable[[str, "Record"], None]]:
    """Shows one bar for each name, on standard error. Without a terminal, prints a line at every tenth of the way.

    Yields a function that takes a name and its latest record.
    """
    console = Console(stderr=True, highlight=False, markup=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal) as bars:
        tasks = {name: bars.add_task(name, total=goal, status="") for name, goal in goals.items()}
        tenths = dict.fromkeys(goals, 0)
        statuses = dict.fromkeys(goals, "")

        def show(name: str, record: "Record") -> None:
            if record["kind"] == "episode":
                statuses[name] = f"return {record['clean_return']:.1f}"
            bars.update(tasks[name], completed=record["step"], status=statuses[name])
            tenth = 10 * record["step"] // max(goals[name], 1)
            if not console.is_terminal and tenth > tenths[name]:
                tenths[name] = tenth
                console.print(f"{name}: {record['step']:,} of {goals[name]:,} steps  {statuses[name]}")

        yield show


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Watcher]:
    """Yields a watcher that writes a new events file. It hides what a killed run logged after `first_step`."""
    writer = require_tensorboard().SummaryWriter(
        str(folder),
        purge_step=first_step + 1 if first_step else None,
        # The file is named after the current second, so without this it could replace the one before it.
        filename_suffix=f".{secrets.token_hex(4)}",
    )

    def write(records: list["Record"]) -> None:
        for record in records:
            for name, value in record.items():
                if name != "step" and isinstance(value, int | float):
                    writer.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    with writer:
        yield write


def require_tensorboard() -> ModuleType:
    return import_extra("tensorboardX", "tensorboard", "TensorBoard logging")


@contextmanager
def video(path: Path, env: "gym.Env") -> Iterator[Callable[["Episodes"], None]]:
    """Yields a function that, called after every step, records the first episode in `env`."""
    import_extra("imageio_ffmpeg", "video", "Recording a video")
    imageio = import_extra("imageio.v2", "video", "Recording a video")
    rate = env.metadata.get("render_fps", 30)
    timing = {"duration": 1000 / rate} if path.suffix.lower() == ".gif" else {"fps": rate, "macro_block_size": 2}
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writer: Any = None
        done = False

        def watch(episodes: "Episodes") -> None:
            nonlocal done, writer
            if not done:
                frame = _frame(env)
                # Opened late, so that an environment that cannot draw leaves no empty file.
                if writer is None:
                    writer = stack.enter_context(imageio.get_writer(path, **timing))
                writer.append_data(frame)
                done = episodes.running[0].length == 0

        yield watch


def _frame(env: "gym.Env") -> "np.ndarray":
    try:
        frame: Any = env.render()
    except Exception as error:
        raise InputError(
            f"The environment could not draw a frame: {error}. "
            "With MuJoCo and no screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        ) from error
    if frame is None:
        raise InputError("The environment draws no frames. Give it the render mode 'rgb_array'.")
    return frame
