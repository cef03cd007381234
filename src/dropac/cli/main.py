"""The `dropac` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
import warnings
from typing import Any

import tyro

from dropac import __version__
from dropac.cli.diagnose import Diagnose
from dropac.cli.evaluate import Collect, Evaluate, Export
from dropac.cli.ope import Ope
from dropac.cli.output import results_only, show_warnings_plainly
from dropac.cli.report import Report
from dropac.cli.study import Study
from dropac.cli.train import Resume, Train
from dropac.errors import DropacError

Command = Train | Resume | Evaluate | Export | Collect | Ope | Diagnose | Study | Report


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        print(f"dropac {__version__}")
        return
    # Searching the libraries' objects for garbage, as they are imported and again at exit, is a fifth of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    description = "Doubly robust actor-critic, for noisy rewards and off-policy data."
    try:
        command: Any = tyro.cli(Command, args=arguments or ["--help"], prog="dropac", description=description)  # type: ignore[call-overload]
        with warnings.catch_warnings(), results_only():
            show_warnings_plainly()
            command.run(arguments)
    except (DropacError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
