"""Settings as people type them, in a TOML file or after `--set`."""

import tomllib
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from dropac.config import Config
from dropac.errors import InputError

_ORIGINS = {field.name: typing.get_origin(field.type) for field in fields(Config)}
_OPTIONAL = {field.name for field in fields(Config) if field.default is None} | {"eval_env"}
LISTS = {name for name, origin in _ORIGINS.items() if origin is tuple}
"""The settings of which one value is itself a list."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return with_plain_names(tomllib.loads(path.read_text("utf-8-sig")), str(path))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error


def with_plain_names(table: Mapping[str, Any], place: str) -> dict[str, Any]:
    options = {name.lower().replace("-", "_"): value for name, value in table.items()}
    if len(options) < len(table):
        raise InputError(f"{place} gives one option twice, in different spellings. Keep one.")
    return options


def read_assignments(pairs: Sequence[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is TOML, in which quotes and brackets may be left out: env=Hopper-v5,Ant-v5."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(
                f"Write each of --set as NAME=VALUE, not {pair!r}. Part several values by commas: algo=sac,td3"
            )
        values[name.strip()] = _loosely_read(text.strip())
    return with_plain_names(values, "--set")


def plain_value(name: str, value: Any) -> Any:
    """One spelling for each value, so that the same run is always recognised. `Config` does the checking."""
    if name == "noise":
        return _plain_noise(str(value))
    if name in LISTS and not isinstance(value, list):
        return [value]
    if not isinstance(value, str):
        return value
    if name in _OPTIONAL and value.strip().lower() == "none":
        return None
    return value.strip().lower().replace("_", "-") if _ORIGINS.get(name) is Literal else value.strip()


def _loosely_read(text: str) -> Any:
    with suppress(ValueError):
        return tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
    if "," in text or text.startswith("["):
        return [_loosely_read(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
    with suppress(ValueError):
        return float(text)
    return text


def _plain_noise(text: str) -> str | None:
    kind, *levels = (part.strip() for part in text.lower().split(":"))
    kind = kind.replace("_", "-")
    try:
        numbers = [float(level) for level in levels]
    except ValueError:
        return text
    if (kind in ("none", "0") and not levels) or (kind == "gaussian" and numbers in ([0], [0, 0])):
        return None
    return ":".join([kind, *(f"{number:.15g}" for number in numbers)])
