"""A study as its file describes it: fixed settings, a grid of values, and named variants crossed with the grid."""

import itertools
import math
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dropac.checks import Count, Whole, checked
from dropac.errors import InputError, did_you_mean
from dropac.settings import TYPES

BUILT_IN = Path(__file__).parent / "builtin"
MOST_RUNS = 10_000

_STUDY_KEYS: dict[str, Any] = {"title": str, "out": str, "steps": Count, "final_episodes": Count}
_RUN_KEYS = {name: kind for name, kind in TYPES.items() if name != "seed"} | {"env": str | None, "eval_env": str | None}
READING_KEYS: dict[str, Any] = {
    **dict.fromkeys(("column", "obs", "categorical", "action_cost", "available"), tuple[str, ...]),
    **dict.fromkeys(("ends", "actions", "cluster", "cost", "dates", "sheet", "decimal", "encoding"), str),
    **{"one_step": bool, "time_limit": Count, "propensity": float | str},
}
"""The options for reading a log, by the names of their flags."""
_RUN_KEYS |= READING_KEYS | {"data": tuple[str, ...]}
_ALL_KEYS = {*_STUDY_KEYS, *_RUN_KEYS, "seed", "seeds", "grid", "variant"}
_LISTS = {name for name, kind in _RUN_KEYS.items() if typing.get_origin(kind) is tuple}
"""The settings of which one value is itself a list."""


class Combination(NamedTuple):
    """One point of the grid with one variant. It is run once for each seed."""

    options: dict[str, Any]
    """Every setting that the study gives it, with `env`, and `data` and its reading options."""
    labels: dict[str, Any]
    """What sets it apart: its environment and log, its variant's name and its values from the grid."""


@dataclass(frozen=True)
class Study:
    """A study's file, with the command line's changes. Values are checked when its runs are planned."""

    name: str
    title: str
    out: str | None = None
    steps: int = 100_000
    final_episodes: int = 10
    seeds: tuple[int, ...] = (0,)
    settings: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()
    """The keys that the command line changed."""

    @classmethod
    def read(cls, source: str, overrides: Mapping[str, Any]) -> "Study":
        """Returns the built-in study or TOML file that `source` names, with `overrides` applied."""
        path = _find_file(source)
        table = read_toml(path)
        try:
            study = _from_table(path.stem, table)
        except InputError as error:
            raise InputError(f"In {source}: {error}") from error
        for name, value in overrides.items():
            study = study._with_variants(_as_list(name, value)) if name == "variant" else study._with(name, value)
        study._require_runnable()
        return replace(study, overridden=frozenset(overrides))

    def combinations(self) -> Iterator[Combination]:
        for values in itertools.product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            for name, variant in self.variants.items() or [("", {})]:
                options = self.settings | variant | point
                task = {key: options[key] for key in ("env", "data") if options.get(key)}
                yield Combination(options, task | point | ({"variant": name} if name else {}))

    def _with(self, name: str, value: Any, in_grid: bool = False) -> "Study":
        """Returns the study with one key set. A narrowed key stays in the grid, so that runs keep their folders."""
        if name in ("seed", "seeds"):
            return replace(self, seeds=_seeds(name, value))
        if name in _STUDY_KEYS and not in_grid:
            return replace(self, **{name: checked(name, value, _STUDY_KEYS[name])})
        _require_run_key(name, "[grid]")
        if any(name in variant for variant in self.variants.values()):
            raise InputError(
                f"{name} is set by a variant, so it cannot also be in [grid] or --set. "
                "Give it in one place, or choose variants with --set variant=NAME."
            )
        if not (in_grid or name in self.grid or _is_several(name, value)):
            return replace(self, settings=self.settings | {name: _normalised(name, value)})
        # In the grid, each path is a log of its own.
        values = _as_list(name, value) if _is_several(name, value) or name == "data" else [value]
        return replace(self, grid=self.grid | {name: [_normalised(name, each) for each in values]})

    def _with_variants(self, names: list[Any]) -> "Study":
        for name in {*map(str, names)} - self.variants.keys():
            raise InputError(f"{self.name} has no variant {name!r}. It has: {', '.join(self.variants) or 'none'}.")
        return replace(self, variants={str(name): self.variants[str(name)] for name in names})

    def _require_runnable(self) -> None:
        given = [self.settings | self.grid | variant for variant in self.variants.values() or [{}]]
        if not all(keys.keys() & {"env", "data"} for keys in given):
            raise InputError(
                f'The study {self.name} names no environment or log. Add env = "Pendulum-v1" or data = "log.csv".'
            )
        if not any("data" in keys for keys in given) and (unused := READING_KEYS.keys() & set().union(*given)):
            raise InputError(f"{min(unused)} says how to read a log, and {self.name} has none. Add data, or remove it.")
        runs = math.prod(map(len, self.grid.values())) * max(len(self.variants), 1) * len(self.seeds)
        if runs > MOST_RUNS:
            raise InputError(
                f"The study {self.name} has {runs:,} runs, and the limit is {MOST_RUNS:,}. Split it, or narrow it."
            )


def read_toml(path: Path) -> dict[str, Any]:
    """Returns a TOML file's table, with its keys in lower case and with underscores."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    return _with_normal_keys(table, str(path))


def read_assignments(pairs: Sequence[str]) -> dict[str, Any]:
    """Returns NAME=VALUE pairs as a dict. A value is TOML, whose quotes and brackets may be left out: algo=sac,td3."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(
                f"Write each of --set as NAME=VALUE, not {pair!r}. Separate several values by commas: algo=sac,td3"
            )
        values[name.strip()] = _parse_value(text.strip())
    return _with_normal_keys(values, "--set")


def _parse_value(text: str) -> Any:
    with suppress(ValueError):
        return tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
    if "," in text or text.startswith("["):
        return [_parse_value(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
    with suppress(ValueError):
        return float(text)
    return text


def _with_normal_keys(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    options = {name.lower().replace("-", "_"): value for name, value in table.items()}
    if len(options) < len(table):
        raise InputError(f"{where} gives one option twice, in different spellings. Keep one.")
    return options


def _normalised(name: str, value: Any) -> Any:
    """Returns the one spelling of a value, so that the same run always gets the same folder."""
    kind = _RUN_KEYS[name]
    if name == "noise":
        return _normalised_noise(str(value))
    if name in ("column", "action_cost") and isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    if name in _LISTS and not isinstance(value, list):
        return [value]
    if not isinstance(value, str):
        return value
    if type(None) in typing.get_args(kind) and value.strip().lower() == "none":
        return None
    return value.strip().lower().replace("_", "-") if typing.get_origin(kind) is Literal else value.strip()


def _normalised_noise(text: str) -> str | None:
    # It imports Gymnasium, which `dropac --help` must not wait for.
    from dropac.envs.noise import parse_noises

    if text.strip().lower() in ("none", "0"):
        return None
    noises = [noise for noise in parse_noises(text) if noise.kind != "gaussian" or any(noise.levels)]
    return "+".join(map(str, noises)) or None


def _find_file(source: str) -> Path:
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    if source.lower() in built_in:
        return built_in[source.lower()]
    if not Path(source).is_file():
        raise InputError(
            f"There is no study {source!r}.{did_you_mean(source, [*built_in, *map(str, Path().glob('*.toml'))])} "
            f"Give a TOML file, or one of: {', '.join(built_in)}."
        )
    return Path(source)


def _from_table(name: str, table: dict[str, Any]) -> Study:
    grid = _with_normal_keys(checked("grid", table.pop("grid", {}), dict), "[grid]")
    entries = [entry for key in ("variant", "variants") if key in table for entry in _as_list(key, table.pop(key))]
    variants = _read_variants(entries)
    _require_each_once(table, grid, variants)
    study = Study(name, title=name)
    for key, value in table.items():
        study = study._with(key, value)
    for key, value in grid.items():
        if key in _LISTS - {"data"} and isinstance(value, list) and len(value) > 1 and not _is_several(key, value):
            raise InputError(f"Each {key} in [grid] is itself a list. Write {[value]} or {[[v] for v in value]}.")
        study = study._with(key, value, in_grid=True)
    return replace(study, variants=variants)


def _require_each_once(top: dict[str, Any], grid: dict[str, Any], variants: dict[str, dict[str, Any]]) -> None:
    for key in top.keys() & grid.keys():
        raise InputError(f"{key} is given both above [grid] and in it. Keep one.")
    if {"seed", "seeds"} <= {*top, *grid}:
        raise InputError("seed and seeds are both given. Keep one.")
    for key in (key for variant in variants.values() for key in variant):
        if key in grid or _is_several(key, top.get(key)):
            raise InputError(f"{key} is both in the grid and set by a variant. Keep one.")


def _read_variants(entries: list[Any]) -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {}
    for entry in entries:
        variant = _with_normal_keys(checked("Each [[variant]]", entry, dict), "A variant")
        name = str(variant.pop("name", "")).strip()
        if not name or name in variants:
            raise InputError('Each [[variant]] needs a name of its own, such as name = "short traces".')
        for key, value in variant.items():
            _require_run_key(key, "a variant")
            if _is_several(key, value):
                raise InputError(f"The variant {name!r} lists several of {key}. Give one, or move them to [grid].")
        variants[name] = {key: _normalised(key, value) for key, value in variant.items()}
    return variants


def _require_run_key(name: str, where: str) -> None:
    if name not in _ALL_KEYS:
        raise InputError(f"Unknown option {name!r}.{did_you_mean(name, _ALL_KEYS)}")
    if name not in _RUN_KEYS:
        raise InputError(f"{name} belongs to the whole study, not to {where}. Move it above the file's first table.")


def _is_several(name: str, value: Any) -> bool:
    """Returns whether `value` lists values of the setting, rather than being one."""
    return isinstance(value, list) and (name not in _LISTS or any(isinstance(item, list | dict) for item in value))


def _as_list(name: str, value: Any) -> list[Any]:
    if value == []:
        raise InputError(f"{name} lists no values. Give one or more.")
    return value if isinstance(value, list) else [value]


def _seeds(name: str, value: Any) -> tuple[int, ...]:
    if name == "seeds" and value and isinstance(value, int):
        raise InputError(f"seeds = {value} could be a count or one seed. List them, as in seeds = [0, 1, 2].")
    return distinct_seeds(_as_list(name, value))


def distinct_seeds(value: object) -> tuple[int, ...]:
    seeds = checked("seeds", value, tuple[Whole, ...])
    if len(set(seeds)) < len(seeds):
        raise InputError("Each seed may be given once only.")
    return seeds
