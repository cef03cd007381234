"""Brings the policies and checkpoints of format versions 1 to 3 up to version 4, as plain trees.

Those versions stored one-hot vectors for categories and discrete actions, where version 4 stores indices.
"""

import re
from typing import Any

import numpy as np

from dropac.inference.encoder import Encoder, values_of_one_hot
from dropac.inference.fields import LogSchema
from dropac.inference.spaces import Spaces

Tree = dict[str, Any]


def upgrade(kind: str, version: int, tree: Tree) -> None:
    """Changes the tree of a file of this kind and version, in place."""
    if version >= 4:
        return
    if kind == "policy":
        _upgrade_policy(tree)
    elif kind == "checkpoint":
        _upgrade_checkpoint(tree)


def _upgrade_policy(policy: Tree) -> Spaces:
    observations = policy["spaces"]["observations"]
    schema = observations["schema"] and LogSchema.from_json(observations["schema"])
    if schema and observations["parts"] == [((), (schema.n_features,), None)]:
        # This stood for a log's features, and not for an environment's array.
        observations["parts"] = []
    observations["origin"] = None
    spaces = Spaces.from_tree(policy["spaces"])
    # Those versions did not centre. With no origin, the next observation would choose one.
    observations["origin"] = np.zeros(len(spaces.observations.columns))
    policy["encoder"] = _encoder(policy.pop("normaliser"), spaces)
    policy["value_offset"] = 0.0
    training = policy["training"]
    if "learner" in training:
        arrays = training["learner"].items()
        training["learner"] = {_array_name(name): array for name, array in arrays}
        training["statistics"] |= {"last_rewards": None, "value_offset": 0.0}
    return spaces


def _array_name(name: str) -> str:
    return re.sub(r"^(reward|value)_model", r"models.\1", name).replace(".average", ".target_params")


def _upgrade_checkpoint(checkpoint: Tree) -> None:
    loop = checkpoint["loop"]
    spaces = _upgrade_policy(loop["policy"])
    network, normaliser = loop["actor"]
    loop["actor"] = (network, _encoder(normaliser, spaces))
    _upgrade_replay(loop["replay"], spaces)
    if checkpoint["validation"] is not None:
        log = checkpoint["validation"]["log"]
        categories = [column.n_categories for column in LogSchema.from_json(log["schema"]).observation_columns]
        log["values"] = values_of_one_hot(log.pop("observations"), categories)
        log["next_values"] = values_of_one_hot(log.pop("next_observations"), categories)


def _encoder(normaliser: tuple[np.ndarray, ...], spaces: Spaces) -> Encoder:
    mean, inverse_spread, limit = normaliser
    return spaces.observations.unscaled_encoder()._replace(mean=mean, inverse_spread=inverse_spread, limit=limit)


def _upgrade_replay(replay: Tree, spaces: Spaces) -> None:
    features, actions, discrete = spaces.observations.size, spaces.actions.size, spaces.actions.discrete
    replay["logging_policy"] = None
    if not discrete and not any(spaces.observations.categories):
        return
    edges = np.cumsum([features, features, actions, 4, actions if discrete else 1, actions])
    for stream, rows in enumerate(replay["rows"]):
        observation, next_observation, action, numbers, constraint, next_action, next_log_mu = np.hsplit(rows, edges)
        if discrete:
            from_log = constraint.any()
            if from_log:
                replay["logging_policy"] = (np.arange(len(rows)), -constraint, None)
            constraint = np.full((len(rows), 1), from_log)
            action, next_action = action.argmax(1, keepdims=True), next_action.argmax(1, keepdims=True)
        values = [values_of_one_hot(each, spaces.observations.categories) for each in (observation, next_observation)]
        fields = [*values, action, numbers, constraint, next_action, next_log_mu]
        replay["rows"][stream] = np.hstack(fields, dtype=np.float32)
