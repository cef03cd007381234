"""Decides from their names which columns are the observations, the action, the reward and so on."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dropac.data.logs.options import (
    AVAILABLE_STEM,
    FLAG_ROLES,
    PROPENSITY_ROLES,
    SEQUENCE_ROLES,
    SINGLE_ROLES,
    ReadOptions,
    listed,
)
from dropac.errors import InputError, did_you_mean
from dropac.inference.fields import column_key, column_name

# These begin many other names, such as `act_date`, so only a number may follow them.
_EVERYDAY_WORDS = ("act", "context")

_PROPENSITY = re.compile(r"(^|[_-])((log)?prob(a|s|ability|abilities)?|propensit[a-z]*|pscores?|logps?)($|[_-])")
_INDEX = re.compile(r"unnamed:?_\d+|index|idx|id|level_\d+|__index_level_\d+__|row(_?(id|number))?")
_NEXT = re.compile(r"(?<![^_])next_|_next$")
_ABOUT_THE_ACTION = re.compile(r"(masks?|dist_inputs|context|for_env|next)(_\d+)*")
_NUMBERED = re.compile(r"\d+(_\d+)*")


class RoleNotFoundError(InputError):
    """The log has no column with a usual name for the reward, the action or the observations."""


@dataclass(frozen=True)
class Roles:
    """The source's column for each thing that a log holds."""

    single: dict[str, str]
    actions: dict[str, str]
    """By what follows the stem: "0" for `action_0`, and "" for `action`."""
    observations: dict[str, str]
    next_observations: dict[str, str]
    """Both by the name in the schema."""
    available: dict[str, str]
    """The columns that say which actions were open, each with its name up to the end of the action's label."""
    categorical: frozenset[str]
    swept_up: frozenset[str]
    """The columns that only a pattern such as `*` chose as observations. Nobody may have looked at them."""

    @property
    def used(self) -> list[str]:
        groups = (self.single, self.actions, self.observations, self.next_observations)
        return list(dict.fromkeys([*(name for group in groups for name in group.values()), *self.available]))

    @property
    def outcome(self) -> str:
        """The column of rewards, or that of costs if there are no rewards."""
        return self.single.get("reward") or self.single["cost"]


def assign_roles(names: Sequence[str], options: ReadOptions, index_columns: Collection[str] = ()) -> Roles:
    """Returns the role of each column, or raises with the option that would settle it."""
    single = _single_columns(names, options)
    available = _available_columns(_without(names, single.values()), options)
    actions = _action_columns(_without(names, [*single.values(), *available]), options)
    free = _without(names, [*single.values(), *actions.values(), *available])
    if options.obs:
        observations, swept_up = _chosen_observations(names, free, options, index_columns)
    else:
        observations, swept_up = _standard_observations(free, options), frozenset()
    following = _next_columns(_without(free, observations.values()), observations, options)
    categorical = frozenset(name for glob in options.categorical for name in _matches("--categorical", glob, names))
    roles = Roles(single, actions, observations, following, available, categorical, swept_up)
    counts = Counter(names)
    if repeated := [name for name in roles.used if counts[name] > 1]:
        raise InputError(f"The log has more than one column named {repeated[0]!r}. Rename or remove one.")
    return roles


def looks_like_propensity(name: str) -> bool:
    return bool(_PROPENSITY.search(name))


def next_step_columns(names: Collection[str]) -> dict[str, str]:
    """Returns each column such as `next_age` or `obs_next_0`, with the column whose next value it seems to hold."""
    known = set(names)
    pairs = ((name, _NEXT.sub("", name, count=1)) for name in names if "next" in name)
    return {name: current for name, current in pairs if current != name and current in known}


def _single_columns(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    found: dict[str, str] = {}
    for role in SINGLE_ROLES:
        if (options.one_step and role in SEQUENCE_ROLES) or (options.propensity and role in PROPENSITY_ROLES):
            continue
        wanted = list(options.names_of(role)) if role in options.columns else _usual_names(role, names, options)
        # A column of shape (N, 1) arrives flattened as `name_0`.
        wanted += [f"{stem}_0" for stem in wanted if f"{stem}_1" not in names]
        if present := [name for name in wanted if name in names]:
            found[role] = present[0]
        elif options.columns.get(role) or (role == "reward" and not options.columns.get("cost")):
            raise _missing(role, names, options)
    return found


def library_steps(names: Container[str]) -> list[str]:
    """Returns RLlib's or ReAgent's name for the step, if that library wrote the table. Elsewhere it may be a time."""
    return [step for episode, step in (("eps_id", "t"), ("mdp_id", "sequence_number")) if episode in names]


def _usual_names(role: str, names: Sequence[str], options: ReadOptions) -> list[str]:
    """Returns the names to try for a role that the user did not map, less those that mean something else here."""
    usual = list(SINGLE_ROLES[role])
    if role == "step":
        usual += library_steps(names)
    if role in PROPENSITY_ROLES:
        is_settled = options.says_which_propensities or any(name in names for name in PROPENSITY_ROLES)
        usual[1:] = [] if is_settled else _without(usual[1:], map(column_name, options.obs))
    # An episode's id may name its cluster too.
    return _without(usual, (column_name(name) for other, name in options.columns.items() if other != "cluster"))


def _family(role: str, names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    """Returns the columns `stem`, `stem_0`, `stem_x` and so on, by what follows the stem."""
    for stem in options.names_of(role):
        pattern = re.compile(re.escape(stem.rstrip("_*")) + r"(?:_(.+)|(\d+)|\[(\d+)\])?")
        matches = map(pattern.fullmatch, _in_order([name for name in names if pattern.match(name)]))
        found = [("".join(match.groups("")), match.string) for match in matches if match]
        if role not in options.columns and stem in _EVERYDAY_WORDS:
            found = [(suffix, name) for suffix, name in found if not suffix or _NUMBERED.fullmatch(suffix)]
        if role == "action":
            found = [(suffix, name) for suffix, name in found if _is_action(suffix)]
        if len(dict(found)) < len(set(found)):
            raise InputError(f"The log spells its {role} columns in two ways. Rename or remove one set.")
        if found:
            return dict(found)
    if options.columns.get(role):
        raise _missing(role, names, options)
    return {}


def _is_action(suffix: str) -> bool:
    return not looks_like_propensity(suffix) and not _ABOUT_THE_ACTION.fullmatch(suffix)


def _action_columns(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    if "," in (given := options.columns.get("action", "")):
        return {name: name for glob in given.split(",") for name in _matches("--column", glob, names)}
    family = _family("action", names, options)
    if not family:
        raise _missing("action", names, options)
    if "" in family:
        return {"": family[""]}
    return {suffix: name for suffix, name in family.items() if _NUMBERED.fullmatch(suffix)} or family


def _available_columns(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    if not options.available:
        return {name: name for name in names if name.startswith(f"{AVAILABLE_STEM}_")}
    found: dict[str, str] = {}
    for glob in filter(None, options.available):
        ending = column_name(glob).rpartition("*")[2] if "*" in glob else ""
        found |= {name: name.removesuffix(ending) for name in _matches("--available", glob, names)}
    return found


def _standard_observations(free: list[str], options: ReadOptions) -> dict[str, str]:
    family = _family("obs", free, options)
    if not family:
        raise RoleNotFoundError(
            "The log has no columns obs_0, obs_1, …. Give --obs to choose the observations from: "
            f"{listed(free) or 'no other column (add a constant one)'}."
        )
    # `obs_next_0` is a next observation, unless the log has those under another name.
    if not _family("next_obs", _without(free, family.values()), options) or "next_obs" in options.columns:
        following = next_step_columns(list(family.values()))
        family = {suffix: name for suffix, name in family.items() if name not in following}
    return {f"obs_{suffix or 0}": name for suffix, name in family.items()}


def _chosen_observations(
    names: Sequence[str], free: list[str], options: ReadOptions, index_columns: Collection[str]
) -> tuple[dict[str, str], frozenset[str]]:
    """Returns the columns that --obs chooses, and those of them that only a pattern such as `*` chose."""
    future = [*next_step_columns(names), *_family("next_obs", free, options).values()]
    chosen: dict[str, str] = {}
    deliberate = set()
    for glob in options.obs:
        # A pattern passes over the reward and the like. A full name, such as `step`, does not.
        is_full_name = column_name(glob) in names
        matches = _matches("--obs", glob, names if is_full_name else free)
        if glob.startswith("*"):
            matches = [name for name in matches if not is_rarely_a_feature(name) and name not in index_columns]
        else:
            deliberate.update(matches)
        chosen |= {name: name for name in _without(matches, future) or matches}
    if not chosen:
        raise InputError(f"--obs chooses no observation. Name one in full, from: {listed(free)}.")
    if len(set(map(column_key, chosen))) < len(chosen):
        raise InputError("--obs takes a column both with and without the prefix 'obs_'. Rename one of them.")
    return chosen, frozenset(chosen.keys() - deliberate)


def is_rarely_a_feature(name: str) -> bool:
    """Returns whether a name is that of an index, an end flag or a propensity."""
    # With --one-step these have no role, but they still tell a row's number or its outcome.
    if any(name in SINGLE_ROLES[role] for role in ("episode", *FLAG_ROLES)):
        return True
    return not name.startswith("obs_") and (looks_like_propensity(name) or bool(_INDEX.fullmatch(name)))


def _next_columns(free: list[str], observations: dict[str, str], options: ReadOptions) -> dict[str, str]:
    if not options.names_of("next_obs"):
        return {}
    is_mapped = "next_obs" in options.columns
    family = {suffix or "0": name for suffix, name in _family("next_obs", free, options).items()}
    pairs = next_step_columns([*free, *observations.values()])
    by_name = {pairs[name]: name for name in free if name in pairs}
    found = {}
    for feature, name in observations.items():
        by_key = family.get(column_key(feature))
        partner = (by_key or family.get(name.rpartition("_")[2])) if is_mapped else (by_name.get(name) or by_key)
        if partner:
            found[feature] = partner
    lacking = [name for feature, name in observations.items() if feature not in found]
    if lacking and (found or is_mapped):
        raise InputError(
            f"The log has next observations ({listed(found.values()) or options.columns['next_obs']}), but none for "
            f"{listed(lacking)}. Add them, or give --column next_obs= to take each next observation from the "
            "following row. If such a column is an observation itself, name it in full in --obs."
        )
    return found


def _matches(flag: str, glob: str, names: Sequence[str]) -> list[str]:
    """Returns the column of that name, or the fields nested in it, or the columns that match it as a pattern."""
    pattern = column_name(glob)
    if pattern in names:
        return [pattern]
    found = [name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}_")]
    if not found:
        hint = did_you_mean(pattern, names)
        raise InputError(f"{flag} {glob!r} matches no column.{hint} Choose from: {listed(names)}.")
    return _in_order(found)


def _in_order(names: Sequence[str]) -> list[str]:
    """Returns the source's order, except that `x_0`, `x_1`, …, `x_10` come together and by number."""
    first: dict[str, int] = {}
    places = {name: first.setdefault(re.sub(r"\d+", "", name), len(first)) for name in names}
    return sorted(names, key=lambda name: (places[name], [int(n) for n in re.findall(r"\d+", name)]))


def _without(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    excluded = set(taken)
    return [name for name in names if name not in excluded]


def _missing(role: str, names: Sequence[str], options: ReadOptions) -> InputError:
    wanted = column_name(options.columns.get(role) or role)
    if role == "reward" and (stems := [stem for stem in options.names_of(role) if f"{stem}_1" in names]):
        return InputError(
            f"The log has no column {wanted!r} with one number in each row. If its rows are whole episodes or batches, "
            f"save one row for each step. To choose one of several rewards, name it: --column reward={stems[0]}_0."
        )
    flag = f"--{role} NAME" if role in ("cluster", "cost") else f"--column {role}=NAME"
    return (InputError if role in options.columns else RoleNotFoundError)(
        f"The log has no column {wanted!r}.{did_you_mean(wanted, names)} Give {flag}, "
        f"with one of: {listed(names) or 'none is left'}."
    )
