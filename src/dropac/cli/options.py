"""Flags that several commands share: the settings, and how to read a log."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from dropac.checks import checked
from dropac.cli.output import say
from dropac.errors import InputError
from dropac.settings import GROUPS, SETTINGS, Main

Switch = tyro.conf.FlagCreatePairsOff[bool]
Pairs = Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE...")]
"""The pairs after each use of a flag."""
FLAT = tyro.conf.arg(prefix_name=False)
"""Marks a field of a nested dataclass: `--help` lists it in the group, and its flag lacks the group's name."""

_WITH_OWN_FLAG = ("seed", "env_kwargs")
"""`train` takes these as --seeds, and as NAME=VALUE pairs."""


def _flags_of(group: Any) -> list[tuple[str, Any, Any]]:
    return [_flag_of(each.name, each.type, each.default) for each in fields(group) if each.name not in _WITH_OWN_FLAG]


def _flag_of(name: str, kind: Any, default: Any) -> tuple[str, Any, Any]:
    description = SETTINGS[name].description
    if kind == bool | None:
        # A pair of switches. Only a flag that was typed counts, so this default is never used.
        return name, Annotated[bool, FLAT, tyro.conf.arg(help=description, help_behavior_hint="")], False
    return name, Annotated[kind, FLAT, tyro.conf.arg(help=description)], default


def _section_of(group: type) -> tuple[str, Any, Any]:
    flags = make_dataclass(group.__name__, _flags_of(group), eq=False, repr=False)
    title = re.sub("(?<=.)(?=[A-Z])", "_", group.__name__).lower()
    # With no help given, tyro would search source files for it, which is slow.
    return title, Annotated[flags, tyro.conf.arg(help=group.__doc__)], field(default_factory=flags)


if TYPE_CHECKING:

    class Settings:
        """A dataclass of flags: the main settings, and then a section for each other group."""

else:
    Settings = make_dataclass("Settings", [*_flags_of(Main), *map(_section_of, GROUPS[1:])], eq=False, repr=False)


def typed_flags(parsed: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the fields of `parsed`, at any depth, whose flags are among `arguments`.

    Comparing with the defaults would not do: a flag that repeats a default must still override a preset.
    """
    typed = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    values: dict[str, Any] = {}
    for name, value in vars(parsed).items():
        flag = name.replace("_", "-")
        if is_dataclass(value):
            values |= typed_flags(value, arguments)
        elif {f"--{flag}", f"--no-{flag}"} & typed:
            values[name] = value
    return values


def keyword_arguments(groups: Pairs) -> dict[str, Any]:
    """Returns NAME=VALUE pairs as a dict. A value is JSON, or True, False or None in any case, or else text."""
    arguments = {}
    for pair in chain(*groups):
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"Write each of --env-kwargs as NAME=VALUE, not {pair!r}.")
        try:
            arguments[name] = json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
        except ValueError:
            arguments[name] = text
    return arguments


if TYPE_CHECKING:
    from dropac.data.logs.log import Log
    from dropac.data.logs.remembered import Remembering

Repeatable = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]
_REPEATABLE = ("column", "obs", "categorical", "action_cost", "available")


@dataclass(frozen=True)
class LogOptions:
    """How to read the log."""

    column: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="NAME=YOURS...")] = ()
    """Your own name for a standard column, as in reward=click."""
    obs: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="GLOB...")] = ()
    """The observation columns, as names or patterns."""
    categorical: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="GLOB...")] = ()
    """Columns whose numbers are categories."""
    one_step: Annotated[Switch, FLAT] = False
    """Each row is an episode of its own."""
    ends: Annotated[Literal["terminated", "truncated"] | None, FLAT] = None
    """How episodes with no flag ended."""
    time_limit: Annotated[int | None, FLAT] = None
    """Episodes of this many steps were cut by a time limit. A long recording is cut into such episodes."""
    actions: Annotated[Literal["discrete", "continuous"] | None, FLAT] = None
    """The kind of action. By default, whole numbers and text are discrete."""
    propensity: Annotated[str | None, FLAT, tyro.conf.arg(metavar="P|uniform")] = None
    """The log is a trial, with this chance of each action."""
    cluster: Annotated[str | None, FLAT, tyro.conf.arg(metavar="COLUMN")] = None
    """Rows with the same value, such as one patient's, are held out and resampled together."""
    cost: Annotated[str | None, FLAT, tyro.conf.arg(metavar="COLUMN")] = None
    """Subtracted from the reward. A cost alone is minimised."""
    action_cost: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="LABEL=NUMBER...")] = ()
    """What each action costs, subtracted from the reward."""
    available: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="GLOB...")] = ()
    """The columns that say which discrete actions were open in each row."""
    dates: Annotated[Literal["day-first", "month-first"] | None, FLAT] = None
    """What 01/02/2024 means, where no other date shows it."""
    sheet: Annotated[str | None, FLAT, tyro.conf.arg(metavar="NAME")] = None
    """The sheet of a workbook, if several could be the log."""
    decimal: Annotated[Literal[".", ","] | None, FLAT] = None
    """The decimal mark, where a CSV file leaves it open."""
    encoding: Annotated[str | None, FLAT, tyro.conf.arg(metavar="NAME")] = None
    """The encoding of a text file that is not UTF-8, such as cp1252."""

    @classmethod
    def among(cls, options: dict[str, Any]) -> "LogOptions":
        """Removes the log's options from `options`. A TOML file may give a repeatable one as text or as a list."""
        own = {field.name: options.pop(field.name) for field in fields(cls) if field.name in options}
        for name in own.keys() & _REPEATABLE:
            if isinstance(own[name], dict):
                own[name] = [f"{key}={value}" for key, value in own[name].items()]
            if not isinstance(own[name], tuple):
                own[name] = (checked(name, [own[name]] if isinstance(own[name], str) else own[name], tuple[str, ...]),)
        return cls(**own)

    def read(
        self,
        paths: Path | Sequence[Path | str],
        late_rewards: bool,
        like: "Remembering | None" = None,
        arguments: Sequence[str] = (),
    ) -> "Log":
        """Reads the log, and prints its notes.

        Args:
            paths: The log's files, folders or patterns.
            late_rewards: Whether an empty reward cell means that nothing was paid.
            like: A policy that may remember how its own log was read. The flags that were typed win.
            arguments: The words after `dropac`, from which an error proposes the whole command.
        """
        from dropac.data.logs.options import as_flags, keywords_of_flags
        from dropac.data.logs.proposal import ProposalError
        from dropac.data.logs.read import read_log

        keywords = keywords_of_flags(vars(self) | {name: sum(getattr(self, name), ()) for name in _REPEATABLE})
        try:
            log = read_log(paths, late_rewards=late_rewards, like=like, **keywords)
        except ProposalError as error:
            command = f"dropac {shlex.join(arguments) or '…'} {as_flags(error.keywords)}"
            raise InputError(error.proposing(command)) from None
        for note in log.notes:
            say(f"note: {note}")
        return log


LogPaths = tyro.conf.Positional[Annotated[tuple[Path, ...], tyro.conf.arg(metavar="LOG [LOG ...]")]]
LogFlags = Annotated[LogOptions, tyro.conf.arg(name="log")]
