"""The settings as flags, and the flags that the user typed."""

import json
import re
from collections.abc import Sequence
from dataclasses import field, fields, is_dataclass, make_dataclass
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import tyro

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
    return [
        (each.name, Annotated[each.type, FLAT, tyro.conf.arg(help=SETTINGS[each.name].description)], each.default)
        for each in fields(group)
        if each.name not in _WITH_OWN_FLAG
    ]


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
