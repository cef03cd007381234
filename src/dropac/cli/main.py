"""The `dropac` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import signal
import sys
import warnings
from typing import get_args

import tyro

from dropac import __version__
from dropac.cli.evaluate import Collect, Diagnose, Evaluate, Export
from dropac.cli.explain import Explain
from dropac.cli.ope import Ope
from dropac.cli.output import exit_if_pipe_closes, results_only, show_warnings_plainly
from dropac.cli.study import Report, Study
from dropac.cli.train import Resume, Train
from dropac.errors import DropacError
from dropac.runs.signals import stop_on_signals

Command = Train | Resume | Evaluate | Export | Collect | Ope | Explain | Diagnose | Study | Report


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
            _run(command, arguments)
    except (DropacError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: This needs more memory than is free. Use less data, smaller sizes or a larger machine.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parsed(arguments: list[str]) -> Command:
    # Parsing the named command alone is quicker, and keeps other commands' options out of the error messages.
    for command in get_args(Command):
        if (name := command.__name__.lower()) == arguments[0]:
            return tyro.cli(command, args=arguments[1:], prog=f"dropac {name}")
    description = "Doubly robust actor-critic, for noisy rewards and off-policy data."
    return tyro.cli(Command, args=arguments, prog="dropac", description=description)


def _run(command: Command, arguments: list[str]) -> None:
    try:
        command.run(arguments)
    except SystemExit as stop:
        if stop.code:
            raise
        # A script would take the status 0 for success.
        raise DropacError("Your own code called sys.exit() before the command had finished.") from stop


def _prepare_process() -> None:
    # Searching the libraries' objects for garbage, as they are imported and again at exit, is a fifth of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a letter such as η.
        sys.stdout.reconfigure(errors="backslashreplace")
