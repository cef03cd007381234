"""The `dropac` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import signal
import sys
import warnings

import tyro

from dropac import __version__
from dropac.cli.diagnose import Diagnose
from dropac.cli.evaluate import Collect, Evaluate, Export
from dropac.cli.ope import Ope
from dropac.cli.output import exit_if_pipe_closes, results_only, show_warnings_plainly
from dropac.cli.report import Report
from dropac.cli.study import Study
from dropac.cli.train import Resume, Train
from dropac.errors import DropacError
from dropac.runs.signals import stop_on_signals

Command = Train | Resume | Evaluate | Export | Collect | Ope | Diagnose | Study | Report


def main(arguments: list[str] | None = None) -> None:
    """Runs one command. A user's mistake ends it with one message and no traceback.

    Args:
        arguments: The words after `dropac`. Unless given, those of this process, which the command then owns.
    """
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if owns_process:
        _prepare_process()
    try:
        with exit_if_pipe_closes(sys.stdout):
            if arguments == ["--version"]:
                print(f"dropac {__version__}")
                return
            command = _parsed(arguments or ["--help"])
        with stop_on_signals(), warnings.catch_warnings(), results_only(owns_process):
            show_warnings_plainly()
            command.run(arguments)
    except (DropacError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: This needs more memory than is free. Use less data, smaller sizes or a larger machine.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parsed(arguments: list[str]) -> Command:
    description = "Doubly robust actor-critic, for noisy rewards and off-policy data."
    return tyro.cli(Command, args=arguments, prog="dropac", description=description)


def _prepare_process() -> None:
    # Searching the libraries' objects for garbage, as they are imported and again at exit, is a fifth of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a letter such as η.
        sys.stdout.reconfigure(errors="backslashreplace")
