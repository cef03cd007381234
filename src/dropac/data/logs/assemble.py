"""Makes a checked log of a table, whatever the table came from."""

import numpy as np

from dropac.data.logs.actions import read_actions, read_log_propensities
from dropac.data.logs.cells import finite_numbers
from dropac.data.logs.episodes import find_episodes
from dropac.data.logs.log import Log
from dropac.data.logs.observations import read_observations
from dropac.data.logs.options import ReadOptions
from dropac.data.logs.roles import assign_roles, listed
from dropac.data.logs.table import Table
from dropac.errors import InputError
from dropac.inference.fields import LogSchema


def assemble(table: Table, options: ReadOptions) -> Log:
    roles = assign_roles(table.names, options)
    rows = table.load(roles.used)
    if rows == 0:
        raise InputError("The log has no rows. Give one with a row for each step.")
    columns = {role: name for role, name in roles.single.items() if not _blank_propensity(table, role, name)}
    rewards = finite_numbers(table, columns["reward"])
    actions = read_actions(table, roles, options.actions)
    propensities = read_log_propensities(table, columns, actions.labels is not None)
    episodes = find_episodes(table, rows, columns, options)
    seen = read_observations(table, roles, episodes)
    used = set(roles.used) - (set(roles.single.values()) - set(columns.values()))
    unused = [name for name in table.names if name not in used]
    notes = table.notes + episodes.notes + seen.notes + actions.notes
    return Log(
        values=seen.current,
        actions=actions.values[episodes.order],
        rewards=rewards[episodes.order],
        terminated=episodes.on_last_rows(episodes.terminated),
        truncated=episodes.on_last_rows(~episodes.terminated),
        next_values=seen.following,
        has_next=seen.has_next,
        log_propensities=None if propensities is None else propensities[episodes.order],
        starts=episodes.starts,
        episode_ids=episodes.ids,
        schema=LogSchema(seen.columns, actions.columns, actions.labels),
        notes=notes + ((f"Unused columns: {listed(unused)}.",) if unused else ()),
        source_rows=episodes.order,
    )


def _blank_propensity(table: Table, role: str, name: str) -> bool:
    """Propensities are optional, so a column of them that was never filled in is merely unused."""
    return role in ("action_prob", "action_logp") and bool(np.isnan(table.numbers(name)).all())
