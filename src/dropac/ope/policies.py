"""What a policy of any kind would do at each row of a log."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.matching import action_order, unknown_categories
from dropac.data.logs.rows import policy_values
from dropac.errors import InputError
from dropac.inference.actions import BoxActions, Choices
from dropac.inference.fields import label_key
from dropac.inference.policy import Policy, load
from dropac.maths.distributions import Categorical
from dropac.ope.kernel import ActionRange

UNIFORM = "uniform"
_CONTINUOUS_DRAWS = 8
_DISCRETE_DRAWS = 64
_CELLS_AT_ONCE = 2**22


class Decisions(NamedTuple):
    actions: np.ndarray
    """Discrete: [rows, labels], probabilities of the log's labels. Continuous: [rows, draws, dimensions]."""
    log_prob: np.ndarray | None
    """Of the logged action. None for continuous actions with no density."""
    notes: tuple[str, ...] = ()

    def among_logged(self) -> np.ndarray:
        """Probabilities in which an action that the log lacks counts as an average one."""
        return self.actions + (1 - self.actions.sum(1, keepdims=True)) / self.actions.shape[1]


def resolve(policy: Any) -> Any:
    """A path or an agent as its `Policy`; anything else as it is."""
    if isinstance(policy, str | os.PathLike):
        return UNIFORM if policy == UNIFORM else load(policy)
    if isinstance(inner := getattr(policy, "policy", None), Policy):
        return inner
    if hasattr(policy, "predict") or callable(policy):
        return policy
    raise InputError(
        f"A {type(policy).__name__} is not a policy. Give an agent, a policy or its path, 'uniform', "
        "an object with predict, or a function of a batch of observations."
    )


def decide(log: Log, policy: Any, stochastic: bool, rng: np.random.Generator) -> Decisions:
    if isinstance(policy, Policy):
        return _of_dropac_policy(log, policy, stochastic, rng)
    if isinstance(policy, str):
        return _of_uniform(log, rng)
    if hasattr(policy, "predict"):
        return _of_predictor(log, policy, stochastic)
    if log.discrete:
        return _from_probabilities(log, _numbers(policy(log.observations.copy())))
    return _from_actions(log, lambda: policy(log.observations.copy()), stochastic)


def _of_dropac_policy(log: Log, policy: Policy, stochastic: bool, rng: np.random.Generator) -> Decisions:
    actions, schema = policy.spaces.actions, policy.spaces.observations.schema
    if actions.discrete != log.discrete:
        kind = "discrete" if actions.discrete else "continuous"
        raise InputError(f"The policy has {actions}, unlike the log. If they are the same, give --actions {kind}.")
    notes = () if schema is None else unknown_categories(log.schema, schema)
    step = max(1, _CELLS_AT_ONCE // max(policy.spaces.observations.size, *policy.config.hidden))
    features = policy_values(log, policy.spaces.observations)
    chunks = [slice(first, first + step) for first in range(0, len(log), step)]
    if isinstance(actions, Choices):
        head, kind_of = np.concatenate([policy.head(features[rows]) for rows in chunks]).astype(float), Categorical()
        probabilities = np.exp(kind_of.log_probs(head)) if stochastic else kind_of.mode(head)
        return _by_label(log, probabilities, actions.labels.tolist())._replace(notes=notes)
    order = np.arange(actions.size) if schema is None else action_order(log.schema, schema, log.actions)

    def act() -> np.ndarray:
        chosen = np.concatenate([policy.act(features[rows], rng if stochastic else None) for rows in chunks])
        return chosen.reshape(len(log), -1)[:, np.argsort(order)]

    decisions = _from_actions(log, act, stochastic)._replace(notes=notes)
    if not stochastic:
        return decisions
    logged = log.actions[:, order]
    shaped = logged.reshape(-1, *actions.shape)
    log_prob = np.concatenate([policy.log_prob(features[rows], shaped[rows]) for rows in chunks])
    return decisions._replace(log_prob=np.where(_within(actions, logged), log_prob, -np.inf))


def _within(box: BoxActions, actions: np.ndarray) -> np.ndarray:
    return (np.abs(actions - box.centre) <= box.radius * (1 + 1e-6) + 1e-6 * np.abs(box.centre)).all(1)


def _of_uniform(log: Log, rng: np.random.Generator) -> Decisions:
    if (labels := log.schema.action_labels) is not None:
        return _by_label(log, np.full((len(log), len(labels)), 1 / len(labels)), labels)
    span = ActionRange.of(log)
    if log.action_bounds is not None and np.isfinite(np.array(log.action_bounds)).all():
        span = span._replace(low=log.action_bounds[0], high=log.action_bounds[1])
    draws = rng.uniform(span.low, span.high, (len(log), _CONTINUOUS_DRAWS, len(span.low)))
    inside = ((log.actions >= span.low) & (log.actions <= span.high) & (span.sides(log.actions) == 0))[:, span.varying]
    note = f"The uniform policy acts from {np.round(span.low, 4).tolist()} to {np.round(span.high, 4).tolist()}."
    return Decisions(draws, np.where(inside.all(1), -span.log_volume, -np.inf), (note,))


def _of_predictor(log: Log, policy: Any, stochastic: bool) -> Decisions:
    observations = _shaped(log.observations, getattr(policy, "observation_space", None))
    takes_flag = "deterministic" in inspect.signature(policy.predict).parameters

    def act() -> np.ndarray:
        result = policy.predict(observations, **({"deterministic": not stochastic} if takes_flag else {}))
        return np.asarray(result[0] if isinstance(result, tuple) else result)

    if (labels := log.schema.action_labels) is None:
        return _from_actions(log, act, stochastic)
    # Sampled frequencies are unbiased for the probabilities, and so are the ratios made from them.
    draws, counts = _DISCRETE_DRAWS if stochastic else 1, np.zeros((len(log), len(labels) + 1))
    index = {label_key(label): column for column, label in enumerate(labels)}
    for _ in range(draws):
        if (chosen := act()).size != len(log):
            raise InputError(f"predict must give one action for each of {len(log):,} rows, not shape {chosen.shape}.")
        distinct, codes = np.unique(chosen.ravel(), return_inverse=True)
        counts[np.arange(len(log)), np.array([index.get(label_key(a), -1) for a in distinct.tolist()])[codes]] += 1
    return _by_label(log, counts[:, :-1] / draws, labels)


def _shaped(columns: np.ndarray, space: Any) -> Any:
    """A log's flat columns as a batch from a Gymnasium space."""
    if isinstance(space, Mapping):
        edges = np.cumsum([np.prod(part.shape, dtype=int) for part in space.values()])[:-1]
        return {name: _shaped(part, space[name]) for name, part in zip(space, np.split(columns, edges, 1), strict=True)}
    if getattr(space, "shape", None) is None:
        return columns.copy()
    if columns.shape[1] != np.prod(space.shape):
        raise InputError(f"The policy reads {space}, but gets {columns.shape[1]} columns. Choose them with --obs.")
    return columns.reshape(-1, *space.shape).astype(space.dtype)


def _from_actions(log: Log, act: Callable[[], Any], stochastic: bool) -> Decisions:
    draws = np.stack([_numbers(act()) for _ in range(_CONTINUOUS_DRAWS if stochastic else 1)])
    if draws.shape[1:2] != (len(log),) or draws[0].size != log.actions.size:
        raise InputError(
            f"The policy's actions have shape {draws.shape[1:]}, and the log's {log.actions.shape}. "
            "Use a policy for the log's task, which gives one action for each row."
        )
    return Decisions(draws.reshape(len(draws), *log.actions.shape).swapaxes(0, 1), None)


def _from_probabilities(log: Log, probabilities: np.ndarray) -> Decisions:
    labels: Sequence[int | str] = log.schema.action_labels or ()
    width = probabilities.shape[1] if probabilities.ndim == 2 and len(probabilities) == len(log) else 0
    if width != len(labels) and not all(isinstance(label, int) and 0 <= label < width for label in labels):
        raise InputError(
            f"For discrete actions the function must give probabilities of shape ({len(log)}, {len(labels)}), "
            f"a column for each of the {Choices(labels)}, but it gave shape {probabilities.shape}."
        )
    totals = probabilities.sum(1, keepdims=True)
    if (wrong := (probabilities < 0).any(1) | (np.abs(totals[:, 0] - 1) > 1e-3)).any():
        raise InputError(
            f"The function gave {probabilities[wrong.argmax()]} for row {wrong.argmax()}. "
            "Give probabilities that are 0 or more and sum to 1."
        )
    return _by_label(log, probabilities / totals, labels if width == len(labels) else range(width))


def _by_label(log: Log, probabilities: np.ndarray, labels: Sequence[int | str]) -> Decisions:
    index = {label_key(label): column for column, label in enumerate(labels)}
    columns = np.array([index.get(label_key(label), -1) for label in log.schema.action_labels or ()])
    if (columns < 0).all():
        raise InputError(f"The log has none of the policy's {Choices(labels)}. Use a policy for the log's task.")
    logged = probabilities[:, columns] * (columns >= 0)
    with np.errstate(divide="ignore"):
        return Decisions(logged, np.log(logged[np.arange(len(log)), log.actions]))


def _numbers(output: Any) -> np.ndarray:
    try:
        values = np.asarray(output, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The policy must give an array of numbers: {error}.") from error
    if not np.isfinite(values).all():
        raise InputError("The policy gave NaN or an infinity for some of the log's observations. Give finite numbers.")
    return values
