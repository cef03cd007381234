"""Settings as flags and as TOML, on top of one another."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import tyro

from dropac.config import Config
from dropac.errors import InputError

Switch = tyro.conf.FlagCreatePairsOff[bool]


@dataclass(frozen=True)
class Settings(Config):
    """The defaults shown are those of SAC with `dr`; the algorithm, preset and target change some."""

    seed: tyro.conf.Suppress[int] = 0
    env_kwargs: tyro.conf.Suppress[Any] = None

    def __post_init__(self) -> None:
        """Flags are checked once they have been laid over the file and the preset."""


def typed_flags(parsed: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """The fields whose flags are among `arguments`: a flag that repeats a default still beats a preset."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    names = {field.name.replace("_", "-"): field.name for field in fields(parsed)}
    return {name: getattr(parsed, name) for flag, name in names.items() if {f"--{flag}", f"--no-{flag}"} & flags}


def keyword_arguments(pairs: Sequence[str]) -> dict[str, Any]:
    """NAME=VALUE pairs, each value read as JSON if it is JSON (True and False count), and else as text."""
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"Write each of --env-kwargs as NAME=VALUE, not {pair!r}.")
        try:
            arguments[name] = json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
        except ValueError:
            arguments[name] = text
    return arguments
