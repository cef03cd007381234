"""A log as networks read it: the spaces of a policy for it, that policy's values, and the learner's packed rows."""

import warnings
from dataclasses import replace

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.outliers import ReadingFilter, RewardSizes, describe_reading, describe_reward, missing_marks
from dropac.data.replay import LoggingPolicy, Replay, RowLayout, Rows
from dropac.data.spans import with_spans
from dropac.errors import InputError
from dropac.inference.actions import Actions, BoxActions, Choices, choices_of
from dropac.inference.encoder import Encoder
from dropac.inference.fields import order_by_element, order_by_name, recoded
from dropac.inference.observations import ObservationLayout
from dropac.inference.spaces import Spaces
from dropac.maths.distributions import Distribution, SquashedGaussian

_LEAST_NARROWNESS = 0.005
_SPARSE_NARROWNESS = 0.3
"""The least at which the constraint keeps the actor within the logged actions."""
_SPARSE_LEVELS = 4
"""A log is sparse if its rows would fill a grid of only this many levels in each dimension of the action."""
_MOST_OUT_OF_BOUNDS = 1 / 3
"""The share of logged actions that may lie outside an environment's bounds, as noise does before it is clipped."""


def spaces_of(log: Log, env: Spaces | None) -> Spaces:
    """Returns the spaces of a policy for this log: the environment's if there is one, else what the log shows."""
    observations = ObservationLayout((), log.schema)
    actions = _logged_actions(log)
    if env is not None:
        if not observations.reads(env.observations) or actions.taken_by(env.actions) is None:
            raise InputError(
                f"The log has {observations} and {actions}, but the environment has {env}. Choose or rename the "
                "columns with --obs, or give the kind of action with --actions."
            )
        _require_same_units(log, env.actions, "environment")
        observations, actions = _with_parts(observations, env.observations), env.actions
    _centre(observations, log)
    return Spaces(observations, actions)


def for_policy(log: Log, spaces: Spaces) -> Log:
    """Returns the log with its actions as a saved policy has them. Refuses one from which it cannot learn."""
    if spaces.observations.normalised:
        raise InputError("The policy was trained behind a normalising wrapper, which a log lacks. Leave out --from.")
    labels = tuple(spaces.actions.labels.tolist()) if isinstance(spaces.actions, Choices) else None
    columns = (spaces.observations.schema or log.schema).action_columns
    log = log.matched_to(replace(log.schema, action_columns=columns, action_labels=labels))
    actions = _logged_actions(log)
    if actions.taken_by(spaces.actions) is None:
        raise InputError(f"The policy has {spaces.actions}, but the log has {actions}. Use a log of the same task.")
    _require_same_units(log, spaces.actions, "policy")
    return log


def policy_values(log: Log, layout: ObservationLayout, next_step: bool = False) -> np.ndarray:
    """Returns the log's observations, or its next observations, as the [rows, columns] values that a policy reads."""
    return layout.centred(_in_columns_of(layout, log, log.next_values if next_step else log.values))


def network_inputs(log: Log) -> tuple[np.ndarray, Encoder]:
    """Returns float32 values of the log's observations, and the encoder that standardises a batch of them."""
    layout = spaces_of(log, None).observations
    values = layout.centred(log.values)
    tamed, _ = ReadingFilter().tamed(values, layout.categories, len(values))
    moments = Encoder.identity(layout.categories).moments(tamed)
    return values, Encoder.standardising(moments.mean, moments.spread(), layout.categories)


def rewards_to_learn_from(log: Log) -> np.ndarray:
    """Returns the log's rewards, with the mean in place of those that cannot be real. Warns of each kind."""
    is_faulty, notes = faulty_rewards(log)
    for note in notes:
        warnings.warn(f"{note} The mean reward stands in for it.", stacklevel=1)
    return np.where(is_faulty, log.rewards[~is_faulty].mean(), log.rewards) if notes else log.rewards


def faulty_rewards(log: Log) -> tuple[np.ndarray, list[str]]:
    """Returns which rewards are marks for a missing value, or a single wild one, and sentences that say where."""
    is_faulty = np.zeros(len(log), bool)
    notes = []
    for name, amounts in log.written_amounts().items():
        # Such an amount on the step that ends a longer episode is a fine.
        is_mark = missing_marks(amounts) & ~(log.terminated & (log.steps > 0))
        is_faulty |= is_mark
        if is_mark.any():
            row = int(is_mark.argmax())
            notes.append(
                f"The {name} is {amounts[row]:g} in {is_mark.sum():,} rows, first {_place(log, row)}. That looks "
                "like a mark for a missing value. If it is a real amount, change its last digit."
            )
    counts, _, wild = RewardSizes().sort(
        np.where(is_faulty, np.median(log.rewards[~is_faulty]), log.rewards), log.terminated
    )
    if wild is not None:
        notes.append(describe_reward(wild.value, _place(log, wild.row)))
    return is_faulty | ~counts, notes


def replay_of(
    log: Log,
    spaces: Spaces,
    layout: RowLayout,
    distribution: Distribution,
    log_propensities: np.ndarray,
    logging_policy: LoggingPolicy | None,
) -> Replay:
    """Returns a buffer of the log's rows, less those whose episode was cut with nothing to bootstrap from."""
    usable = log.has_next | log.terminated
    if not usable.any():
        raise InputError(
            "No row of this log has a next observation or ends its episode, so there is nothing to learn from. "
            "If each row stands alone, use --one-step."
        )
    actions = spaces.actions
    if isinstance(actions, Choices):
        indices = actions.indices(np.array(log.schema.action_labels))
        order = np.full(actions.size, -1)
        order[indices] = np.arange(len(indices))
        logging_policy = logging_policy and logging_policy.reordered(order)
        action, log_mu, constraint = indices[log.actions, None], log_propensities, 1.0
    else:
        unit = actions.to_unit(log.actions.reshape(-1, *actions.shape))
        has_density = (np.abs(unit) < 1) | isinstance(distribution, SquashedGaussian)
        action, log_mu = distribution.to_latent(unit), log_propensities + actions.log_volume(has_density)
        constraint = _narrowness(log_mu, actions.size)
    continues = ~(log.terminated | log.truncated) & np.roll(usable, -1)
    rows = Rows(
        observation=policy_values(log, spaces.observations),
        next_observation=policy_values(log, spaces.observations, next_step=True),
        action=action,
        log_mu=log_mu,
        reward=rewards_to_learn_from(log),
        terminated=log.terminated,
        continues=continues,
        constraint=constraint,
        next_action=np.roll(action, -1, 0) * continues[:, None],
        next_log_mu=np.roll(log_mu, -1) * continues,
    )
    _warn_of_wild_readings(log)
    if layout.late_rewards:
        rows, usable = with_spans(rows, log.terminated | log.truncated, usable)
    logging_policy = logging_policy and logging_policy._replace(states=logging_policy.states[usable])
    replay = Replay.holding(layout, layout.pack(rows)[slice(None) if usable.all() else usable], logging_policy)
    if log.available is not None and isinstance(actions, Choices):
        replay.closed = _closed_actions(log, actions)[usable]
    return replay


def _closed_actions(log: Log, actions: Choices) -> np.ndarray:
    """Returns `Replay.closed`. A log does not say what was closed after an episode's last row."""
    closed = np.logical_not(log.available_among(actions.labels.tolist()))  # type: ignore[arg-type]
    has_next_row = ~(log.terminated | log.truncated)
    return np.stack([closed, np.roll(closed, -1, 0) & has_next_row[:, None]], 1)


def _warn_of_wild_readings(log: Log) -> None:
    columns = log.schema.observation_columns
    _, found = ReadingFilter().tamed(log.values, tuple(column.n_categories for column in columns), len(log))
    for row, value, column in found:
        warnings.warn(describe_reading(columns[column].name, value, _place(log, row)), stacklevel=1)


def _place(log: Log, row: int) -> str:
    return f"in data row {(row if log.source_rows is None else log.source_rows[row]) + 1:,}"


def _logged_actions(log: Log) -> Actions:
    if log.schema.action_labels is not None:
        return choices_of(log.schema.action_labels)
    return BoxActions(*(log.action_bounds or (log.actions.min(0), log.actions.max(0))))


def _require_same_units(log: Log, actions: Actions, owner: str) -> None:
    if not isinstance(actions, BoxActions):
        return
    share = (np.abs(log.actions - actions.centre) > 1.05 * actions.radius).mean(0).max()
    if share > _MOST_OUT_OF_BOUNDS:
        raise InputError(
            f"{share:.0%} of the log's actions lie outside the {owner}'s {actions}: they run from "
            f"{log.actions.min():.4g} to {log.actions.max():.4g}. Convert them to its units, or clip them if it does."
        )
    if share and owner == "policy":
        warnings.warn(
            f"{share:.1%} of the log's actions lie outside the saved policy's {actions}, and count as its bounds. "
            "For a wider range, train a new policy on all the logs.",
            stacklevel=1,
        )


def _with_parts(own: ObservationLayout, env: ObservationLayout) -> ObservationLayout:
    """Returns the log's columns in the environment's order and types, unless they hold text that it does not."""
    order = own.order_in(env)
    if order is None or any(mine and not env.categories[i] for mine, i in zip(own.categories, order, strict=True)):
        return own
    assert own.schema is not None
    columns = tuple(own.columns[i] for i in np.argsort(order))
    return ObservationLayout(env.parts, replace(own.schema, observation_columns=columns))


def _centre(layout: ObservationLayout, log: Log) -> None:
    is_precise = log.values.dtype == np.float64
    layout.centre_on(
        np.median(_in_columns_of(layout, log, log.values), 0) if is_precise else np.zeros(len(layout.columns))
    )


def _in_columns_of(layout: ObservationLayout, log: Log, values: np.ndarray) -> np.ndarray:
    source = log.schema.observation_columns
    if layout.schema is not None:
        order = order_by_name([column.name for column in source], layout.columns)
    else:
        order = _order_for_environment(layout, log)
    values = recoded(values, source, layout.columns, order)
    for i in np.flatnonzero(layout.categories) if layout.parts else ():
        if (values[:, i] < 0).any():
            raise InputError(f"The log's column {source[order[i]].name!r} holds values outside the policy's space.")
    return values


def _order_for_environment(layout: ObservationLayout, log: Log) -> list[int]:
    logged = ObservationLayout((), log.schema)
    order = logged.order_in(layout)
    if order is not None:
        return np.argsort(order).tolist()
    # The log may hold more than the policy reads, if names say which columns are which.
    names = [column.name for column in logged.columns]
    wanted = order_by_element(names, [column.name for column in layout.columns]) if len(layout.parts) > 1 else None
    if wanted is None:
        raise InputError(
            f"The policy reads {len(layout.columns)} observation columns ({layout}), but the log has {logged}. "
            "Choose or rename them with --obs."
        )
    return wanted


def _narrowness(log_mu: np.ndarray, dimensions: int) -> float:
    """Returns the share of a uniform policy's variance that the logging policy lacks, going by their entropies.

    A log that tries every action needs no constraint, and one would only pull the policy to the middle of the box.
    With many dimensions, even random actions cannot try them all, and the actor would follow the critics' errors.
    """
    divergence_from_uniform = max(log_mu.mean() / dimensions + np.log(2), 0)
    sparseness = min(_SPARSE_LEVELS / len(log_mu) ** (1 / dimensions), 1)
    return max(1 - np.exp(-2 * divergence_from_uniform), _SPARSE_NARROWNESS * sparseness, _LEAST_NARROWNESS)
