"""Decides from their names which columns are the observations, the action, the reward and so on."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dropac.data.logs.options import ReadOptions
from dropac.errors import InputError, did_you_mean
from dropac.inference.fields import column_key, column_name

# After the standard name come those of D4RL and Minari.
_SINGLE = {
    "reward": ("reward", "rewards"),
    "episode": ("episode",),
    "step": ("step",),
    "order": (),
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "done": ("done", "dones"),
    "action_prob": ("action_prob",),
    "action_logp": ("action_logp",),
}
_FAMILIES = {
    "action": ("action", "actions"),
    "obs": ("obs", "observations", "observation"),
    "next_obs": ("next_obs", "next_observations", "next_observation"),
}
_SEQUENTIAL = ("episode", "step", "order", "terminated", "truncated", "done")


@dataclass(frozen=True)
class Roles:
    """The source's column for each thing that a log holds."""

    single: dict[str, str]
    actions: dict[str, str]
    """By what follows the stem: "0" for `action_0`, and "" for `action`."""
    observations: dict[str, str]
    next_observations: dict[str, str]
    """Both by the name in the schema."""
    categorical: frozenset[str]

    @property
    def used(self) -> list[str]:
        groups = (self.single, self.actions, self.observations, self.next_observations)
        return list(dict.fromkeys(name for group in groups for name in group.values()))


def assign_roles(names: Sequence[str], options: ReadOptions) -> Roles:
    for role in options.columns:
        if role not in (known := [*_SINGLE, *_FAMILIES]):
            raise InputError(f"--column cannot map {role!r}.{did_you_mean(role, known)} It maps {listed(known)}.")
    single = _single_columns(names, options)
    actions = _action_columns([name for name in names if name not in single.values()], options)
    free = [name for name in names if name not in {*single.values(), *actions.values()}]
    observations = _observation_columns(names, free, options)
    following = _next_columns([name for name in free if name not in observations.values()], observations, options)
    categorical = [name for glob in options.categorical for name in _matches("--categorical", glob, names)]
    roles = Roles(single, actions, observations, following, frozenset(categorical))
    counts = Counter(names)
    if repeated := [name for name in roles.used if counts[name] > 1]:
        raise InputError(f"The log has more than one column named {repeated[0]!r}. Rename or remove one.")
    return roles


def stems(role: str, options: ReadOptions) -> tuple[str, ...]:
    """The names that a role goes by. Mapping it to nothing switches it off."""
    if role not in options.columns:
        return (_SINGLE | _FAMILIES)[role]
    return (column_name(options.columns[role]),) if options.columns[role] else ()


def listed(names: Iterable[str]) -> str:
    """Names for a sentence, with each long numbered run as one pattern."""
    patterns = {name: re.sub(r"(?<=_)\d+(?=_|$)", "*", name) for name in names}
    counts = Counter(patterns.values())
    return ", ".join(dict.fromkeys(like if counts[like] > 3 else name for name, like in patterns.items()))


def _single_columns(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    mapped = {column_name(name) for name in options.columns.values()}
    found = {}
    for role in _SINGLE:
        if options.one_step and role in _SEQUENTIAL:
            continue
        wanted = [stem for stem in stems(role, options) if role in options.columns or stem not in mapped]
        # A column of shape (N, 1) arrives flattened as `name_0`.
        wanted += [f"{stem}_0" for stem in wanted if f"{stem}_1" not in names]
        if present := [name for name in wanted if name in names]:
            found[role] = present[0]
        elif role == "reward" or options.columns.get(role):
            raise _missing(role, names, options)
    return found


def _family(role: str, names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    """The columns `stem`, `stem_0`, `stem_x` and so on, by what follows the stem."""
    for stem in stems(role, options):
        pattern = re.compile(re.escape(stem.rstrip("_*")) + r"(?:_(.+)|(\d+)|\[(\d+)\])?")
        matches = (pattern.fullmatch(name) for name in _in_order(names))
        if found := [("".join(match.groups("")), match.string) for match in matches if match]:
            if len(dict(found)) < len(set(found)):
                raise InputError(f"The log spells its {role} columns in two ways. Rename or remove one set.")
            return dict(found)
    if options.columns.get(role):
        raise _missing(role, names, options)
    return {}


def _action_columns(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    if "," in (given := options.columns.get("action", "")):
        return {name: name for glob in given.split(",") for name in _matches("--column", glob, names)}
    family = _family("action", names, options)
    if "" in family:
        return {"": family[""]}
    numbered = {suffix: name for suffix, name in family.items() if _numbered(suffix)}
    # A propensity under a name of its own must not become a dimension of the action.
    named = {suffix: name for suffix, name in family.items() if not re.search("prob|propensit|logp", suffix)}
    if not named:
        raise _missing("action", names, options)
    return numbered or named


def _observation_columns(names: Sequence[str], free: list[str], options: ReadOptions) -> dict[str, str]:
    if not options.obs:
        family = _family("obs", free, options)
        if not family:
            raise InputError(
                f"The log has no columns obs_0, obs_1, …. Give --obs to choose the observations from: "
                f"{listed(free) or 'no other column (add a constant one)'}."
            )
        return {f"obs_{suffix or 0}": name for suffix, name in family.items()}
    chosen: list[str] = []
    for glob in options.obs:
        # A pattern passes over the reward and the like; a full name, such as `step`, does not.
        matches = _matches("--obs", glob, names if column_name(glob) in names else free)
        partners = {f"next_{name}" for name in matches}
        chosen += [name for name in matches if name not in partners]
    if len(set(map(column_key, chosen))) < len(set(chosen)):
        raise InputError("--obs takes a column both with and without the prefix 'obs_'. Rename one of them.")
    return {name: name for name in chosen}


def _next_columns(free: list[str], observations: dict[str, str], options: ReadOptions) -> dict[str, str]:
    if not stems("next_obs", options):
        return {}
    family = {suffix or "0": name for suffix, name in _family("next_obs", free, options).items()}
    found = {}
    for feature, name in observations.items():
        partner = family.get(column_key(feature))
        if "next_obs" in options.columns:
            partner = partner or family.get(name.rpartition("_")[2])
        elif f"next_{name}" in free:
            partner = f"next_{name}"
        if partner:
            found[feature] = partner
    lacking = [name for feature, name in observations.items() if feature not in found]
    if lacking and (found or "next_obs" in options.columns):
        raise InputError(
            f"The log has next observations, but none for {listed(lacking)}. Add them, or give "
            "--column next_obs= to take each next observation from the following row."
        )
    return found


def _matches(flag: str, glob: str, names: Sequence[str]) -> list[str]:
    """The column of that name, or the fields nested in it, or the columns that match it as a pattern."""
    pattern = column_name(glob)
    if pattern in names:
        return [pattern]
    found = [name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}_")]
    if not found:
        hint = did_you_mean(pattern, names)
        raise InputError(f"{flag} {glob!r} matches no column.{hint} Choose from: {listed(names)}.")
    return _in_order(found)


def _in_order(names: Sequence[str]) -> list[str]:
    """The source's order, except that `x_0`, `x_1`, …, `x_10` come together and by number."""
    first: dict[str, int] = {}
    places = {name: first.setdefault(re.sub(r"\d+", "", name), len(first)) for name in names}
    return sorted(names, key=lambda name: (places[name], [int(n) for n in re.findall(r"\d+", name)]))


def _numbered(suffix: str) -> bool:
    return bool(re.fullmatch(r"\d+(_\d+)*", suffix))


def _missing(role: str, names: Sequence[str], options: ReadOptions) -> InputError:
    wanted = column_name(options.columns.get(role) or role)
    return InputError(
        f"The log has no column {wanted!r}.{did_you_mean(wanted, names)} Give --column {role}=NAME, "
        f"with one of: {listed(names) or 'none is left'}."
    )
