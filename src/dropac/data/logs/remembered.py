"""How a policy remembers the way in which its log was read, and reads a later log in that way.

A log's schema holds its `reading`: the options that were given, and under "found" the column of each role.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from dropac.data.logs.episodes import Recording
from dropac.data.logs.options import (
    AVAILABLE_STEM,
    FLAG_ROLES,
    PROPENSITY_ROLES,
    SEQUENCE_ROLES,
    SINGLE_ROLES,
    ReadOptions,
)
from dropac.data.logs.roles import Roles
from dropac.errors import InputError
from dropac.inference.fields import Column, LogSchema, column_key, column_name
from dropac.inference.policy import Policy


class _Agent(Protocol):
    @property
    def policy(self) -> Policy: ...


Remembering = Policy | _Agent | LogSchema


class Merged(NamedTuple):
    options: ReadOptions
    remembered: dict[str, Any]
    """Those of the options that came from the policy."""


def reading_of(
    options: ReadOptions, roles: Roles, columns: Sequence[Column], recording: Recording | None
) -> dict[str, Any]:
    """Returns what a policy stores. Patterns become names, so that a later log's new columns are not swept up."""
    reading = options.to_json()
    if options.obs:
        reading["obs"] = list(dict.fromkeys(roles.observations[column.source] for column in columns))
    if options.categorical:
        reading["categorical"] = sorted(roles.categorical)
    found: dict[str, Any] = roles.single | {"action": ",".join(roles.actions.values())}
    if recording:
        # Values on a later log are comparable only over as many steps.
        reading["time_limit"] = int(recording.length)
        found["interval"] = recording.interval
    return reading | {"found": found}


def interval_doubts(own: LogSchema, policy: LogSchema) -> tuple[str, ...]:
    """Returns a doubt if a recording's rows are not as far apart as those that the policy was trained on."""
    now, then = (schema.reading.get("found", {}).get("interval") for schema in (own, policy))
    if not now or not then or abs(now - then) < 0.2 * then:
        return ()
    return (f"The log has a row every {now:.6g} s, but the policy's own had one every {then:.6g} s. Resample it.",)


def schema_of(like: Remembering | None) -> LogSchema | None:
    """Returns the schema of a policy or an agent, or None if it was not trained on a log."""
    if like is None or isinstance(like, LogSchema):
        return like
    try:
        return (like if isinstance(like, Policy) else like.policy).spaces.observations.schema
    except AttributeError:
        raise InputError(f"like is a {type(like).__name__}. Give an agent, or a policy from dropac.load.") from None


def with_remembered(given: ReadOptions, schema: LogSchema | None, names: Collection[str] | None = None) -> Merged:
    """Returns the given options, and those remembered ones that neither they nor the table's `names` overrule."""
    if schema is None:
        return Merged(given, {})
    remembered = dict(schema.reading)
    found = remembered.pop("found", {})
    remembered["columns"] = dict(remembered.get("columns", {}))
    _drop_overruled(remembered, given, found)
    if names is not None:
        _fit_to_table(remembered, set(names), found)
    remembered = {name: value for name, value in remembered.items() if value}
    keywords = remembered | given.to_json()
    keywords["columns"] = remembered.get("columns", {}) | dict(given.columns)
    # Codes stay categories in a log whose own cells would pass for numbers.
    codes = [column.name for column in schema.observation_columns if column.categories and column.name in (names or ())]
    keywords["categorical"] = [*keywords.get("categorical", ()), *codes]
    return Merged(ReadOptions.of(**keywords), remembered)


def _drop_overruled(remembered: dict[str, Any], given: ReadOptions, found: dict[str, str]) -> None:
    _drop(remembered, *given.columns, *(name for name in given.to_json() if name != "columns"))
    if given.says_which_propensities:
        _drop(remembered, "propensity", *PROPENSITY_ROLES)
    if given.one_step:
        _drop(remembered, "ends", "time_limit")
    if given.time_limit or any(map(given.columns.get, SEQUENCE_ROLES)):
        _drop(remembered, "one_step")
    if "time" in found and (given.columns.get("time") == "" or given.ends):
        _drop(remembered, "time", "date", "time_limit")
    if "reward" in given.columns and found.get("reward") not in given.names_of("reward"):
        # Costs are in the units of the reward that they came with.
        _drop(remembered, "cost", "action_cost")


def _fit_to_table(remembered: dict[str, Any], names: set[str], found: dict[str, str]) -> None:
    """Drops what the table says itself, as one from `write_log` does."""
    for role, written in list(remembered["columns"].items()):
        # Without a cost or a cluster, a result would change its meaning. So those are asked for even if absent.
        is_optional = role not in ("cost", "cluster") or not names.isdisjoint(SINGLE_ROLES[role])
        if is_optional and written and not _has_column(written, names):
            _drop(remembered, role, *(("date", "time_limit") if role == "time" else ()))
    if any(role in names and role not in found for role in FLAG_ROLES) and "episode" in names:
        _drop(remembered, "one_step", "ends", "time_limit")
    if not names.isdisjoint(PROPENSITY_ROLES):
        _drop(remembered, "propensity")
    if "subtracted_cost" in names and "subtracted_cost" not in found:
        _drop(remembered, "cost", "action_cost")
    if any(name.startswith(AVAILABLE_STEM) for name in names):
        _drop(remembered, "available")
    standard = {name: f"obs_{column_key(name)}" for name in remembered.get("obs", ()) if name not in names}
    remembered["obs"] = [standard[name] if standard.get(name) in names else name for name in remembered.get("obs", ())]
    remembered["categorical"] = [name for name in remembered.get("categorical", ()) if name in names]


def _has_column(written: str, names: set[str]) -> bool:
    """Returns whether the table has the column, stem or first listed column that --column gave."""
    stem = column_name(written.partition(",")[0]).rstrip("_*")
    return any(name.startswith(stem) and not name.removeprefix(stem)[:1].isalpha() for name in names)


def _drop(remembered: dict[str, Any], *keys: str) -> None:
    for key in keys:
        remembered.pop(key, None)
        remembered["columns"].pop(key, None)
