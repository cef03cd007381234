"""The kinds of policy that can be evaluated, and how each is asked what it would do in a log."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from gymnasium import spaces

from dropac.data.logs.log import Log, action_order, unknown_categories
from dropac.data.logs.rows import policy_values
from dropac.envs.spaces import describe
from dropac.errors import InputError, fault_in_words
from dropac.inference.fields import LogSchema
from dropac.inference.policy import BEST_FILE, POLICY_FILE, Policy, find_policy_file, load
from dropac.maths.distributions import Categorical
from dropac.ope.decisions import (
    DRAWS,
    Decisions,
    Labels,
    OfRows,
    checked_probabilities,
    frequencies,
    from_choices,
    from_continuous_actions,
    from_probabilities,
    uniform_decisions,
)
from dropac.ope.episodes import chunks
from dropac.ope.histories import policy_inputs
from dropac.ope.model_frames import model_frames
from dropac.ope.rules import BY_POSITION, Listed, for_rows, is_listed, misspelling, observations_of, ways_to_call

UNIFORM = "uniform"


class Predictor(Protocol):
    """An agent or a model: dropac's, Stable-Baselines3's, scikit-learn's or the user's own."""

    @property
    def predict(self) -> Callable[..., Any]: ...


class Entries(Protocol):
    """An array, a Series or a data frame, with an action or the actions' probabilities for each row."""

    def __array__(self) -> np.ndarray: ...


PolicyLike: TypeAlias = Predictor | Callable[..., Any] | str | os.PathLike[str] | Entries


def resolve(policy: PolicyLike) -> tuple[Any, Path | None]:
    """Returns a path or an agent as its `Policy`, and anything else as it is; and the file that was read, if any."""
    if is_listed(policy):
        return policy, None
    if isinstance(policy, str | os.PathLike):
        return (UNIFORM, None) if policy == UNIFORM else _loaded(Path(policy))
    if isinstance(inner := getattr(policy, "policy", None), Policy):
        return inner, None
    if hasattr(policy, "predict") or callable(policy):
        return policy, None
    raise InputError(
        f"A {type(policy).__name__} is not a policy. Give an agent, a policy or its path, 'uniform', "
        "'column:NAME', 'constant:LABEL', an array with an entry for each row, an object with predict, or a function."
    )


def _loaded(path: Path) -> tuple[Policy, Path]:
    """The folder of a run from a log means its best policy, because the last one has often overfitted."""
    file = find_policy_file(path)
    policy = load(file)
    best = file.with_name(BEST_FILE)
    if path.is_dir() and file.name == POLICY_FILE and policy.seen and best.is_file():
        return load(best), best
    return policy, file


def remembered_schema(policies: Iterable[Any]) -> LogSchema | None:
    """Returns the schema of the first resolved policy that was trained on a log. It says how that log was read."""
    schemas = (each.spaces.observations.schema for each in policies if isinstance(each, Policy))
    return next(filter(None, schemas), None)


def is_sampled(policy: Any, stochastic: bool, discrete: bool) -> bool:
    """Whether the policy is known only through actions that it draws in its own way."""
    if not stochastic or isinstance(policy, Policy | str | Listed) or hasattr(policy, "n_features_in_"):
        return False
    return hasattr(policy, "predict") or not discrete


def decide(
    log: Log, policy: Any, stochastic: bool, rng: np.random.Generator, groups: np.ndarray | None = None
) -> Decisions:
    """Returns the decisions of a resolved policy.

    `groups` gives each row's group in the bootstrap. A sampled policy is called on one group at a time: it may toss
    one coin for a whole batch, and only then does the bootstrap see that error.
    """
    if isinstance(policy, Policy):
        return _of_dropac_policy(log, policy, stochastic, rng)
    if isinstance(policy, str):
        return uniform_decisions(log, rng)
    if isinstance(policy, Listed):
        return _of_output(log, policy.entries.__getitem__, _batches(log), False, rng)
    try:
        decisions = _of_users_policy(log, policy, stochastic, rng, groups)
    except (ValueError, TypeError) as fault:
        if isinstance(fault, InputError) or not hasattr(policy, "n_features_in_"):
            raise
        raise InputError(
            f"The model failed on the log's columns: {fault_in_words(fault)}. Give its predictions in its place, as in "
            "model.predict(table)."
        ) from fault
    names = log.schema.feature_names
    if hasattr(policy, "n_features_in_") and not hasattr(policy, "feature_names_in_") and len(names) > 1:
        order = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
        note = f"The model has no column names, so it is taken to read {order} in that order. --obs sets the order."
        return decisions._replace(notes=(*decisions.notes, note))
    return decisions


def _of_users_policy(
    log: Log, policy: Any, stochastic: bool, rng: np.random.Generator, groups: np.ndarray | None
) -> Decisions:
    sampled = is_sampled(policy, stochastic, log.discrete)
    batches = _batches(log, groups if sampled else None)
    if not hasattr(policy, "predict"):
        return _of_function(log, policy, batches, sampled, rng)
    if stochastic and log.discrete and hasattr(policy, "predict_proba") and hasattr(policy, "classes_"):
        inputs, labels = _model_inputs(log, policy), policy.classes_.tolist()
        return from_probabilities(log, lambda rows: (policy.predict_proba(inputs(rows)), labels), batches, rng)
    act = _predict(log, policy, stochastic)
    if not log.discrete:
        return from_continuous_actions(log, act, batches, DRAWS if sampled else 1)
    if sampled:
        return from_probabilities(log, lambda rows: frequencies(act, rows), batches, rng)
    return from_choices(log, act, batches, rng)


def _of_function(
    log: Log, function: Callable[..., Any], batches: list[np.ndarray], sampled: bool, rng: np.random.Generator
) -> Decisions:
    """Nothing in a function says what it reads, so the first way to call it that raises no error is taken."""
    # As many rows as memory allows, so that a rule such as "above the median" sees the whole table.
    large = batches if sampled else chunks(np.arange(len(log)), 1 + len(log.schema.action_labels or ()) // 4)
    faults: dict[str, Exception] = {}
    for way, call in ways_to_call(log, function):
        try:
            act = partial(_output_for, log, call)
            return _of_output(log, act, batches if way == BY_POSITION else large, sampled, rng)
        except InputError as error:
            raise InputError(f"{error}{misspelling(log, function)}") from error
        except Exception as fault:
            faults[way] = fault
    found = " ".join(f"Given {way}: {fault_in_words(fault)}." for way, fault in faults.items())
    raise InputError(f"The policy's function failed. {found}{misspelling(log, function)}") from next(
        iter(faults.values())
    )


def _output_for(log: Log, call: OfRows, rows: np.ndarray) -> np.ndarray:
    output = for_rows(log, call(rows), rows)
    if output.ndim == 0:
        # It may be a rule for one row that happens not to fail on many, so its answer must not stand for them all.
        raise ValueError("it returned one value, and not one for each row")
    return output


def _of_output(log: Log, act: OfRows, batches: list[np.ndarray], sampled: bool, rng: np.random.Generator) -> Decisions:
    """Returns the decisions of what gives continuous actions, labels or probabilities. Its shape tells which."""
    if not log.discrete:
        return from_continuous_actions(log, act, batches, DRAWS if sampled else 1)
    first = act(batches[0])

    def output(rows: np.ndarray) -> np.ndarray:
        return first if rows is batches[0] else act(rows)

    if first.ndim == 1 or (first.shape[1:] == (1,) and len(log.schema.action_labels or ()) > 1):
        return from_choices(log, output, batches, rng)
    return from_probabilities(log, lambda rows: checked_probabilities(log, output(rows), rows), batches, rng)


def _batches(log: Log, groups: np.ndarray | None = None, width: int = 1) -> list[np.ndarray]:
    width = max(width, log.schema.n_features, len(log.schema.action_labels or ()))
    if groups is None:
        return chunks(np.arange(len(log)), width)
    by_group = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    return [batch for rows in by_group for batch in chunks(rows, width)]


def _of_dropac_policy(log: Log, policy: Policy, stochastic: bool, rng: np.random.Generator) -> Decisions:
    actions, layout = policy.spaces.actions, policy.spaces.observations
    if actions.discrete != log.discrete:
        kind = "discrete" if actions.discrete else "continuous"
        raise InputError(f"The policy has {actions}, unlike the log. If they are the same, give --actions {kind}.")
    values = policy_inputs(log, policy)
    masks = log.available_among(policy.actions or ())
    batches = _batches(log, width=max(layout.size, actions.size, *policy.config.hidden))

    def open_in(rows: np.ndarray) -> np.ndarray | None:
        return None if masks is None else masks[rows]

    def probabilities(rows: np.ndarray) -> tuple[np.ndarray, Labels]:
        head = policy.head(values[rows], open_in(rows))
        return np.exp(Categorical().log_probs(head.astype(float))), policy.actions or ()

    if not log.discrete:
        decisions = _of_continuous_dropac_policy(log, policy, values, batches, rng if stochastic else None)
    elif stochastic:
        decisions = from_probabilities(log, probabilities, batches, rng)
    else:
        decisions = from_choices(log, lambda rows: best_labels(policy, values[rows], open_in(rows)), batches, rng)
    unknown = () if layout.schema is None else unknown_categories(log.schema, layout.schema)
    return decisions._replace(notes=decisions.notes + unknown)


def best_labels(policy: Policy, values: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Returns the labels of a discrete policy's deterministic actions."""
    return np.array(policy.actions)[policy.head(values, masks).argmax(-1)]


def _of_continuous_dropac_policy(
    log: Log, policy: Policy, values: np.ndarray, batches: list[np.ndarray], rng: np.random.Generator | None
) -> Decisions:
    box, schema = policy.spaces.actions, policy.spaces.observations.schema
    order = np.arange(box.size) if schema is None else action_order(log.schema, schema, log.actions)

    def act(rows: np.ndarray) -> np.ndarray:
        return policy.act(values[rows], rng).reshape(len(rows), -1)[:, np.argsort(order)]

    decisions = from_continuous_actions(log, act, batches, 1 if rng is None else DRAWS)
    if rng is None:
        return decisions
    logged = log.actions[:, order].reshape(-1, *box.shape)
    return decisions._replace(
        log_prob=np.concatenate([policy.log_prob(values[rows], logged[rows]) for rows in batches])
    )


def _predict(log: Log, model: Any, stochastic: bool) -> OfRows:
    observations = _model_inputs(log, model)
    flag = {"deterministic": not stochastic} if "deterministic" in inspect.signature(model.predict).parameters else {}

    def act(rows: np.ndarray) -> np.ndarray:
        result = model.predict(observations(rows), **flag)
        return for_rows(log, result[0] if isinstance(result, tuple) else result, rows)

    return act


def _model_inputs(log: Log, model: Any) -> OfRows:
    """Returns the function that gives rows in the form that the model reads: by name wherever it has names."""
    if hasattr(model, "feature_names_in_"):
        return model_frames(log, model)
    space = getattr(model, "observation_space", None)
    if isinstance(space, spaces.Dict | spaces.Tuple | spaces.Discrete | spaces.MultiDiscrete):
        layout = describe(space, spaces.Discrete(1)).observations
        numbers = policy_values(log, layout) + layout.first_categories
        return lambda rows: _batch_in(space, iter(numbers[rows].T))
    observations = observations_of(log)
    shape = getattr(space, "shape", None)
    wanted = getattr(model, "n_features_in_", log.schema.n_features) if shape is None else math.prod(shape)
    if wanted != log.schema.n_features:
        raise InputError(
            f"The policy reads {wanted} columns, but gets {log.schema.n_features}. Choose them with --obs."
        )
    if space is None or shape is None:
        return observations
    return lambda rows: observations(rows).reshape(-1, *shape).astype(space.dtype)


def _batch_in(space: spaces.Space, columns: Iterator[np.ndarray]) -> Any:
    """Returns a batch of observations from a Gymnasium space, using up as many columns as it has elements."""
    if isinstance(space, spaces.Dict):
        return {name: _batch_in(part, columns) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_batch_in(part, columns) for part in space)
    shape = space.shape or ()
    return np.stack([next(columns) for _ in range(math.prod(shape))], 1).reshape(-1, *shape).astype(space.dtype)
