"""A study as its file describes it: fixed settings, a grid of values, and named variants crossed with the grid."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dropac.checks import Count, Whole, checked
from dropac.errors import InputError, did_you_mean
from dropac.settings import SETTINGS
from dropac.studies.spelling import LISTS, plain_value, read_toml, with_plain_names

BUILT_IN = Path(__file__).parent / "builtin"
MOST_RUNS = 10_000

_OWN: dict[str, Any] = {"title": str, "out": str, "steps": Count, "final_episodes": Count}
_SETTINGS = {"env", "eval_env", *SETTINGS} - {"seed"}
_KNOWN = {*_OWN, *_SETTINGS, "seeds", "grid", "variant"}


class Combination(NamedTuple):
    options: dict[str, Any]
    """Every setting that the study gives it, with `env`."""
    marks: dict[str, Any]
    """What sets it apart: its environment, its variant's name and its values from the grid."""


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    out: str | None = None
    steps: int = 100_000
    final_episodes: int = 10
    seeds: tuple[int, ...] = (0,)
    settings: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, source: str, overrides: Mapping[str, Any]) -> "Study":
        """`source` is a built-in study's name or a TOML file."""
        path = _found(source)
        table = read_toml(path)
        try:
            study = _from_table(path.stem, table)
        except InputError as error:
            raise InputError(f"In {source}: {error}") from error
        for name, value in overrides.items():
            study = study._only(_listed(name, value)) if name == "variant" else study._with(name, value)
        study._require_whole()
        return study

    def combinations(self) -> Iterator[Combination]:
        for values in itertools.product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            for name, own in self.variants.items() or [("", {})]:
                options = self.settings | own | point
                yield Combination(options, {"env": options["env"]} | point | ({"variant": name} if name else {}))

    def _with(self, name: str, value: Any, in_grid: bool = False) -> "Study":
        """A name stays in the grid when it is narrowed to one value, so that its runs keep their folders."""
        if name in ("seed", "seeds"):
            return replace(self, seeds=_seeds(name, value))
        if name in _OWN and not in_grid:
            return replace(self, **{name: checked(name, value, _OWN[name])})
        _require_setting(name, "[grid]")
        if any(name in own for own in self.variants.values()):
            raise InputError(
                f"{name} is set by a variant, so it cannot also be in [grid] or --set. "
                "Give it in one place, or choose variants with --set variant=NAME."
            )
        if not (in_grid or name in self.grid or _is_several(name, value)):
            return replace(self, settings=self.settings | {name: plain_value(name, value)})
        values = value if _is_several(name, value) else [value]
        return replace(self, grid=self.grid | {name: [plain_value(name, item) for item in _listed(name, values)]})

    def _only(self, names: list[Any]) -> "Study":
        for name in {*map(str, names)} - self.variants.keys():
            raise InputError(f"{self.name} has no variant {name!r}. It has: {', '.join(self.variants) or 'none'}.")
        return replace(self, variants={str(name): self.variants[str(name)] for name in names})

    def _require_whole(self) -> None:
        if not all("env" in self.settings | self.grid | own for own in self.variants.values() or [{}]):
            raise InputError(f'The study {self.name} names no environment. Add one, such as env = "Pendulum-v1".')
        runs = math.prod(map(len, self.grid.values())) * max(len(self.variants), 1) * len(self.seeds)
        if runs > MOST_RUNS:
            raise InputError(
                f"The study {self.name} has {runs:,} runs, and the limit is {MOST_RUNS:,}. Split it, or narrow it."
            )


def _found(source: str) -> Path:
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
    grid = with_plain_names(checked("grid", table.pop("grid", {}), dict), "[grid]")
    variants = _variants(
        [entry for key in ("variant", "variants") if key in table for entry in _listed(key, table.pop(key))]
    )
    for key in table.keys() & grid.keys():
        raise InputError(f"{key} is given both above [grid] and in it. Keep one.")
    if len({"seed", "seeds"} & (table.keys() | grid.keys())) > 1:
        raise InputError("seed and seeds are both given. Keep one.")
    study = Study(name, title=name)
    for key, value in table.items():
        study = study._with(key, value)
    for key, value in grid.items():
        if key in LISTS and isinstance(value, list) and len(value) > 1 and not _is_several(key, value):
            raise InputError(f"Each {key} in [grid] is itself a list. Write {[value]} or {[[v] for v in value]}.")
        study = study._with(key, value, in_grid=True)
    for key in study.grid.keys() & {key for own in variants.values() for key in own}:
        raise InputError(f"{key} is both in the grid and set by a variant. Keep one.")
    return replace(study, variants=variants)


def _variants(entries: list[Any]) -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {}
    for entry in entries:
        own = with_plain_names(checked("Each [[variant]]", entry, dict), "A variant")
        name = str(own.pop("name", "")).strip()
        if not name or name in variants:
            raise InputError('Each [[variant]] needs a name of its own, such as name = "short traces".')
        for key, value in own.items():
            _require_setting(key, "a variant")
            if _is_several(key, value):
                raise InputError(f"The variant {name!r} lists several of {key}. Give one, or move them to [grid].")
        variants[name] = {key: plain_value(key, value) for key, value in own.items()}
    return variants


def _require_setting(name: str, place: str) -> None:
    if name == "data":
        raise InputError("A study learns in environments. To learn from a log: dropac train --data LOG --seeds 0 1 2")
    if name in _KNOWN | {"seed"} and name not in _SETTINGS:
        raise InputError(f"{name} belongs to the whole study, not to {place}. Move it above the file's first table.")
    if name not in _SETTINGS:
        raise InputError(f"Unknown option {name!r}.{did_you_mean(name, _KNOWN)}")


def _is_several(name: str, value: Any) -> bool:
    return isinstance(value, list) and (name not in LISTS or any(isinstance(item, list) for item in value))


def _listed(name: str, value: Any) -> list[Any]:
    if value == []:
        raise InputError(f"{name} lists no values. Give one or more.")
    return value if isinstance(value, list) else [value]


def _seeds(name: str, value: Any) -> tuple[int, ...]:
    if name == "seeds" and value and isinstance(value, int):
        raise InputError(f"seeds = {value} could be a count or one seed. List them, as in seeds = [0, 1, 2].")
    seeds = checked("seeds", _listed(name, value), tuple[Whole, ...])
    if len(set(seeds)) < len(seeds):
        raise InputError("Each seed may be given once only.")
    return seeds
