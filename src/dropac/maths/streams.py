"""One random stream for each purpose, so that two targets can be compared seed by seed."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    ACTOR_CRITIC_START = 0
    MODEL_START = 1
    ENVIRONMENT = 2
    EXPLORATION = 3
    SAMPLING = 4
    MODEL_SAMPLING = 5
    REWARD_NOISE = 6
    EVALUATION = 7
    PREDICTION = 8
    DIAGNOSIS = 9
    FOLDS = 10
    FITTED_Q = 11
    FITTED_BEHAVIOUR = 12
    BOOTSTRAP = 13
    HINDSIGHT = 14
    CLONING = 15


def stream(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *position)))


def derived_seed(seed: int, purpose: Purpose, *position: int) -> int:
    return int(stream(seed, purpose, *position).integers(2**30))
