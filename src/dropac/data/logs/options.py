"""The options of `read_log`, and the standard names of the columns that they can map."""

import codecs
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from numbers import Integral
from typing import Any, Literal, get_args

from dropac.errors import InputError, did_you_mean
from dropac.inference.dates import DateOrder
from dropac.inference.fields import column_name

Ends = Literal["terminated", "truncated"]
ActionKind = Literal["discrete", "continuous"]
DecimalMark = Literal[".", ","]

# After the standard name come those of D4RL, Minari, Tianshou, RLlib, ReAgent and Open Bandit Pipeline, and others.
SINGLE_ROLES = {
    "reward": ("reward", "rewards", "rew"),
    "episode": ("episode", "eps_id", "mdp_id"),
    "step": ("step",),
    "order": (),
    "time": (),
    "date": (),
    "terminated": ("terminated", "terminals", "terminations", "terminateds"),
    "truncated": ("truncated", "timeouts", "truncations", "truncateds"),
    "done": ("done", "dones"),
    "action_prob": ("action_prob", "action_probability", "pscore", "propensity_score", "propensity"),
    "action_logp": ("action_logp", "infos_action_log_probs", "action_log_probs", "action_log_prob"),
    "cluster": ("episode_cluster",),
    "cost": (),
    "subtracted_cost": ("subtracted_cost",),
}
_FAMILY_ROLES = {
    "action": ("action", "actions", "act"),
    "obs": ("obs", "observations", "observation", "context"),
    "next_obs": ("next_obs", "next_observations", "next_observation", "new_obs"),
}
FLAG_ROLES = ("terminated", "truncated", "done")
SEQUENCE_ROLES = ("episode", "step", "order", "time", "date", *FLAG_ROLES)
PROPENSITY_ROLES = ("action_prob", "action_logp")
AVAILABLE_STEM = "action_available"
"""A written log says which actions were open in columns such as `action_available_call`."""


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_log`: what the user says about a log that the log does not say itself."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The mapped roles, among them the cluster and the cost."""
    obs: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    one_step: bool = False
    ends: Ends | None = None
    time_limit: int | None = None
    actions: ActionKind | None = None
    propensity: float | Literal["uniform"] | None = None
    action_cost: Mapping[str, float] = field(default_factory=dict)
    available: tuple[str, ...] = ()
    dates: DateOrder | None = None
    sheet: str | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    late_rewards: bool = False

    @classmethod
    def of(cls, **keywords: Any) -> "ReadOptions":
        """Returns the options for keywords in any form that `read_log` takes or `to_json` gives."""
        given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
        columns = {column_name(role): name for role, name in given.get("columns", {}).items()}
        columns |= {role: given.pop(role) for role in ("cluster", "cost") if role in given}
        columns = {role: "" if name is None else str(name) for role, name in columns.items()}
        for name in given.keys() & {"obs", "categorical", "available"}:
            given[name] = _as_tuple(given[name])
        if given.get("propensity", "uniform") != "uniform":
            given["propensity"] = _number("--propensity", given["propensity"], "uniform, or a number such as 0.5")
        costs = dict(given.get("action_cost", {}))
        costs = {str(label): _number("--action-cost", cost, "a number") for label, cost in costs.items()}
        given.update(columns=columns, action_cost=costs)
        return cls(**given)

    def __post_init__(self) -> None:
        _check_choice("--ends", self.ends, get_args(Ends))
        _check_choice("--actions", self.actions, get_args(ActionKind))
        _check_choice("--dates", self.dates, get_args(DateOrder))
        _check_choice("--decimal", self.decimal, get_args(DecimalMark))
        if self.time_limit is not None and not (isinstance(self.time_limit, Integral) and self.time_limit > 0):
            raise InputError(f"--time-limit is {self.time_limit!r}. Give a whole number of steps, 1 or more.")
        if self.one_step and self.time_limit not in (None, 1):
            raise InputError("--one-step and --time-limit contradict each other. Give one of them.")
        if isinstance(self.propensity, float) and self.propensity <= 0:
            raise InputError(f"--propensity is {self.propensity:g}. An action that was taken had a chance above 0.")
        if self.propensity is not None and any(map(self.columns.get, PROPENSITY_ROLES)):
            raise InputError("--propensity and a column of propensities contradict each other. Give one of them.")
        for role in self.columns:
            if role not in (known := [*SINGLE_ROLES, *_FAMILY_ROLES]):
                raise InputError(f"--column cannot map {role!r}.{did_you_mean(role, known)} It maps {listed(known)}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(f"--encoding {self.encoding!r} is not known. Give one such as cp1252.") from error

    def names_of(self, role: str) -> tuple[str, ...]:
        """Returns the names that a role's column may have. A role that is mapped to nothing has none."""
        if role not in self.columns:
            return (SINGLE_ROLES | _FAMILY_ROLES)[role]
        return (column_name(self.columns[role]),) if self.columns[role] else ()

    @property
    def outcome_names(self) -> tuple[str, ...]:
        """The names by which a header is known: those of the reward and of the cost."""
        return self.names_of("reward") + self.names_of("cost")

    @property
    def says_which_propensities(self) -> bool:
        return self.propensity is not None or any(role in self.columns for role in PROPENSITY_ROLES)

    def to_json(self) -> dict[str, Any]:
        """Returns the options that were given, as plain data."""
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name))}
        return json.loads(json.dumps(given, default=lambda number: number.item()))


def keywords_of_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords of `read_log` for the command line's options, in which a mapping is NAME=VALUE words."""
    keywords = dict(flags)
    keywords["columns"] = _pairs("--column", keywords.pop("column", ()), "NAME=YOURS, such as reward=click")
    keywords["action_cost"] = _pairs("--action-cost", keywords.get("action_cost", ()), "LABEL=NUMBER, such as call=2.5")
    return keywords


def _pairs(flag: str, words: Sequence[str], form: str) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise InputError(f"Write {flag} as {form}, not {word!r}.")
    # An action's label may hold an equals sign, and so may the user's name for a column.
    return dict(word.rsplit("=", 1) if flag == "--action-cost" else word.split("=", 1) for word in words)


def as_flags(keywords: Mapping[str, Any]) -> str:
    """Returns the keywords of `read_log` as the user would type them in a shell."""

    def words() -> Iterator[str]:
        for name, value in keywords.items():
            yield "--column" if name == "columns" else f"--{name.replace('_', '-')}"
            if isinstance(value, Mapping):
                yield from (f"{key}={item}" for key, item in value.items())
            elif value is not True:
                yield from value if isinstance(value, list) else [str(value)]

    return shlex.join(words())


def as_patterns(names: Iterable[str]) -> list[str]:
    """Returns the names, with each long numbered run as one pattern."""
    patterns = {name: re.sub(r"(?<=_)\d+(?=_|$)", "*", name) for name in names}
    counts = Counter(patterns.values())
    return list(dict.fromkeys(pattern if counts[pattern] > 3 else name for name, pattern in patterns.items()))


def listed(names: Iterable[str]) -> str:
    """Returns names for a sentence."""
    shown = as_patterns(names)
    return ", ".join(shown[:40]) + (f" and {len(shown) - 40:,} more" if len(shown) > 40 else "")


def _as_tuple(globs: str | Sequence[str]) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(map(str, globs))


def _number(flag: str, value: Any, wanted: str) -> float:
    """Returns a number, which may be written as text such as 1/3."""
    try:
        number = float(Fraction(value) if isinstance(value, str) else value)
    except (TypeError, ValueError, ArithmeticError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{flag} is {value!r}. Give {wanted}.")
    return number


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{flag} is {value!r}. Give {' or '.join(map(repr, choices))}.")
