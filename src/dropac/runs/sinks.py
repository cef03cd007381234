"""Where records go besides the run folder: the terminal and TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dropac.errors import import_extra
from dropac.training.records import Record

Watcher = Callable[[list[Record]], bool | None]
"""Called after every step and evaluation with the records that it gave. Returning False ends training."""


@contextmanager
def progress_bars(goals: dict[str, int]) -> Iterator[Callable[[str, Record], None]]:
    """One bar for each name, on standard error. Without a terminal, a line at every tenth of the way."""
    console = Console(stderr=True, highlight=False, markup=False)
    label, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    columns = (
        label,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        status,
    )
    with Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal) as bars:
        tasks = {name: bars.add_task(name, total=goal, status="") for name, goal in goals.items()}
        tenths, returns = dict.fromkeys(goals, 0), dict.fromkeys(goals, "")

        def show(name: str, record: Record) -> None:
            if record["kind"] == "episode":
                returns[name] = f"return {record['clean_return']:.1f}"
            bars.update(tasks[name], completed=record["step"], status=returns[name])
            tenth = 10 * record["step"] // max(goals[name], 1)
            if not console.is_terminal and tenth > tenths[name]:
                tenths[name] = tenth
                console.print(f"{name}: {record['step']:,} of {goals[name]:,} steps  {returns[name]}")

        yield show


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Watcher]:
    """`first_step` hides what a killed run logged after its last checkpoint."""
    writer = require_tensorboard().SummaryWriter(str(folder), purge_step=first_step + 1 if first_step else None)

    def write(records: list[Record]) -> None:
        for record in records:
            for name, value in record.items():
                if name != "step" and isinstance(value, int | float):
                    writer.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    with writer:
        yield write


def require_tensorboard() -> ModuleType:
    return import_extra("tensorboardX", "tensorboard", "TensorBoard logging")
