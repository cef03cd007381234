"""One of d3rlpy's offline learners, for so many seconds of processor time. Saves its policy, and prints one JSON line.

The settings follow d3rlpy's reproductions of the papers. ReBRAC has the others' two layers and batch of 256, with which
it makes about five times as many updates in that time, and the median of its paper's penalties.
"""

import json
import os
import sys
import time

import d3rlpy
import numpy as np
import torch
from d3rlpy.algos import IQLConfig, ReBRACConfig, TD3PlusBCConfig
from d3rlpy.models import VectorEncoderFactory
from d3rlpy.preprocessing import ReturnBasedRewardScaler, StandardObservationScaler


def config_of(name, log):
    scaler = StandardObservationScaler(log["observations"].mean(0), log["observations"].std(0))
    if name == "TD3+BC":
        return TD3PlusBCConfig(observation_scaler=scaler)
    if name == "IQL":
        ends = np.flatnonzero(log["terminals"] + log["timeouts"])
        returns = np.diff(log["rewards"].cumsum()[ends], prepend=0)
        rewards = ReturnBasedRewardScaler(float(returns.max()), float(returns.min()), 1000)
        return IQLConfig(observation_scaler=scaler, reward_scaler=rewards)
    critic = VectorEncoderFactory([256, 256], use_layer_norm=True)
    return ReBRACConfig(
        observation_scaler=scaler, critic_encoder_factory=critic, batch_size=256, actor_beta=0.01, critic_beta=0.01
    )


def train(name, log, seconds, seed, policy):
    d3rlpy.seed(seed)
    arrays = dict(np.load(log))
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    algorithm = config_of(name, arrays).create()
    algorithm.build_with_dataset(dataset)
    started = time.process_time()
    while time.process_time() < started + seconds:
        algorithm.update(dataset.sample_transition_batch(algorithm.batch_size))
    algorithm.save_policy(policy)
    return {"updates": algorithm.grad_step}


torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
print(json.dumps(train(**json.loads(sys.argv[1]))))
