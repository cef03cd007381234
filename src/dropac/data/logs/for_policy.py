"""A log's observations as the features that a dropac policy reads."""

import numpy as np

from dropac.data.logs.log import Log
from dropac.data.logs.matching import features_in
from dropac.errors import InputError
from dropac.inference.fields import ObservationLayout


def policy_features(log: Log, layout: ObservationLayout) -> tuple[np.ndarray, np.ndarray]:
    """Of the observations and the next observations: by name for a policy from a log, else by position."""
    both = [log.observations, log.next_observations]
    if layout.schema is not None:
        both = [features_in(log.schema, layout.schema, features) for features in both]
    elif any(column.categories for column in log.schema.observation_columns):
        raise InputError("This policy comes from an environment and reads numbers, but the log has categories.")
    elif log.schema.n_features != layout.columns:
        raise InputError(
            f"The policy reads {layout.columns} observation columns, but the log has {log.schema.n_features}. "
            "Choose them with --obs."
        )
    return layout.from_columns(both[0]), layout.from_columns(both[1])
