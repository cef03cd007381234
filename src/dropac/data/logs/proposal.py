"""Proposes the options for a table whose columns have no usual names. It only proposes: the user runs them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from dropac.data.logs.cells import Cells
from dropac.data.logs.options import FLAG_ROLES, SEQUENCE_ROLES, ReadOptions, as_patterns
from dropac.data.logs.recordings import is_recording, recording_columns
from dropac.data.logs.roles import is_rarely_a_feature, library_steps, looks_like_propensity, next_step_columns
from dropac.data.logs.table import Table
from dropac.errors import InputError

# Each list has the likeliest words first.
_REWARD_WORDS = (
    "reward profit margin revenue outcome conversion converted purchase purchased bought click clicked visit "
    "response responded success survived recovered retained renewed sales spend spent gain result score "
    "status target label y"
)
_ACTION_WORDS = (
    "action treatment treat treated arm trt rx decision offer variant intervention campaign choice therapy drug dose "
    "valve throttle torque command cmd control setpoint discount item segment group assigned condition price"
)
_CLUSTER_NAME = re.compile(r"(user|customer|client|patient|subject|account|member|household)(_?(id|no|number))?")
_ID_NAME = re.compile(r"(.*_)?(id|uuid|rownames)")
_MOST_COLUMNS_SEEN = 200
_SAMPLE_ROWS = 5000
_MOST_ACTIONS = 100
_MOST_KINDS_OF_PEOPLE = 10


class ProposalError(InputError):
    """A role was not found. `keywords` are those to add to `read_log`, as far as the columns suggest them."""

    def __init__(self, cause: str, keywords: dict[str, Any]) -> None:
        self.cause = cause
        self.keywords = keywords
        call = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        super().__init__(self.proposing(f"read_log(…, {call})"))

    def proposing(self, command: str) -> str:
        return (
            f"{self.cause} The columns suggest this. Check each role, and that every observation was known before "
            f"the action:\n  {command}"
        )

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Any]]]:
        return ProposalError, (self.cause, self.keywords)


def with_proposal(error: InputError, table: Table, options: ReadOptions) -> InputError:
    """Returns the error with the options that the table suggests, or as it is if it suggests none."""
    try:
        keywords = _proposed(table, _samples(table), options)
    except ValueError:
        return error
    return ProposalError(str(error), keywords) if keywords else error


def _samples(table: Table) -> dict[str, Cells]:
    names = list(dict.fromkeys(table.names))[:_MOST_COLUMNS_SEEN]
    rows = table.load(names[:1], names)
    # Evenly spread, because a table may be sorted by its action.
    spread = np.arange(0, rows, rows // _SAMPLE_ROWS + 1)
    return {name: table[name].sample(spread) for name in names if rows and table.length(name) == rows}


def _proposed(table: Table, samples: dict[str, Cells], options: ReadOptions) -> dict[str, Any]:
    """Raises `ValueError` if no column could be the reward or the action."""
    taken = {name for role in ("reward", "action", "cost", "cluster") for name in _having(role, samples, options)}
    taken |= set(library_steps(samples))
    free = [name for name in samples if name not in taken and not is_rarely_a_feature(name)]
    has_episodes = options.time_limit or any(
        _having(role, samples, options) for role in ("episode", "step", "time", *FLAG_ROLES)
    )
    clock = _clock(table, samples, options)
    free = [name for name in free if name not in clock.values()]
    columns = {}
    if not _having("action", samples, options):
        columns["action"] = _action([name for name in free if not _rank(name, _REWARD_WORDS)], samples)
        free.remove(columns["action"])
    if not _having("reward", samples, options) and not _having("cost", samples, options):
        columns["reward"] = _reward(free, samples)
        free.remove(columns["reward"])
    if not options.says_which_propensities and not _having("action_prob", samples, options):
        chances = [name for name in samples if looks_like_propensity(name) and _are_chances(samples[name])]
        columns |= {"action_prob": chances[0]} if chances else {}
    keywords: dict[str, Any] = {"columns": columns} if columns else {}
    if not options.obs and not _having("obs", samples, options):
        keywords["obs"] = _observations(free, samples, columns.get("reward"), len(samples) < len(set(table.names)))
    if not options.one_step and not has_episodes and not clock and not next_step_columns(samples):
        keywords["one_step"] = True
        repeated = [name for name in free if _names_people(samples[name]) and _repeats(table[name])]
        keywords |= {"cluster": repeated[0]} if repeated and "cluster" not in options.columns else {}
    return keywords


def _clock(table: Table, samples: dict[str, Cells], options: ReadOptions) -> dict[str, str]:
    """Returns the columns of a recording's time and unit by role, or nothing if the table is no recording."""
    single = {role: found[0] for role in SEQUENCE_ROLES if (found := _having(role, samples, options))}
    found_roles = single | recording_columns((table[name] for name in samples), single, options)
    return found_roles if "time" in found_roles and is_recording(table, found_roles, options) else {}


def _having(role: str, names: Iterable[str], options: ReadOptions) -> list[str]:
    """Returns the columns that have the role already."""
    stems = "|".join(re.escape(stem) for written in options.names_of(role) for stem in written.split(","))
    ending = ".+" if role == "obs" else r"\d+"
    return [name for name in names if stems and re.fullmatch(rf"({stems})(_{ending})?", name)]


def _rank(name: str, ranked_words: str) -> int:
    """Returns how strongly a name suggests a role: 0 if it has none of the words, and most if it is an early one."""
    words = ranked_words.split()
    own = re.findall(r"[^\W_]+", name)
    is_past = not {"last", "past", "prior", "previous", "prev", "history"}.isdisjoint(own)
    ranks = [len(words) - words.index(word) for word in own if word in words and not is_past]
    return max(ranks, default=0) + len(words) * (name in words)


def _action(names: list[str], samples: dict[str, Cells]) -> str:
    """Returns the column with the likeliest name, or else the last full one of a few words or numbers."""

    def likelihood(name: str) -> tuple[int, bool, bool, np.bool_]:
        cells, rank = samples[name], _rank(name, _ACTION_WORDS)
        is_full = not np.isnan(cells.numbers_or_gaps).any()
        return rank, bool(rank and _ID_NAME.fullmatch(name)), is_full, np.isinf(cells.numbers).any()

    choices = [
        name for name in names if _rank(name, _ACTION_WORDS) or 1 < len(samples[name].text.labels) <= _MOST_ACTIONS
    ]
    return max(reversed(choices), key=likelihood)


def _reward(names: list[str], samples: dict[str, Cells]) -> str:
    """Returns the column of numbers with the likeliest name, or else the last full one."""
    numbers = [name for name in reversed(names) if not np.isinf(samples[name].numbers_or_gaps).any()]
    answers = [name for name in names if _rank(name, _REWARD_WORDS) and np.isfinite(samples[name].amounts).all()]
    amounts = numbers + answers
    return max(amounts, key=lambda name: (_rank(name, _REWARD_WORDS), np.isfinite(samples[name].amounts).all()))


def _observations(free: list[str], samples: dict[str, Cells], reward: str | None, is_partial: bool) -> list[str]:
    """Leaves out ids and what may be other outcomes: columns named like one that stand after or beside the reward."""
    order = list(samples)
    first_outcome = order.index(reward) if reward else len(order)
    while first_outcome and _rank(order[first_outcome - 1], _REWARD_WORDS):
        first_outcome -= 1
    next_columns = next_step_columns(order)
    outcomes = {name for name in order[first_outcome:] if _rank(name, _REWARD_WORDS)} | set(next_columns)
    names = [name for name in free if name not in outcomes and not _ID_NAME.fullmatch(name)]
    names = [name for name in names if not _names_people(samples[name])]
    # Reading refuses observations of which only some have a next value.
    names = [name for name in names if name in next_columns.values()] or names
    return ["*"] if is_partial or not names else as_patterns(names)


def _names_people(cells: Cells) -> bool:
    """A column such as `member` may say who the row is about, or only whether they are one, or of which kind."""
    has_many = len(cells.text.labels) > min(_MOST_KINDS_OF_PEOPLE, len(cells.values) / 4)
    return bool(_CLUSTER_NAME.fullmatch(cells.name)) and has_many


def _are_chances(cells: Cells) -> bool:
    return bool(((cells.numbers > 0) & (cells.numbers <= 1)).all())


def _repeats(cells: Cells) -> bool:
    return len(cells.text.labels) < len(cells.values)
