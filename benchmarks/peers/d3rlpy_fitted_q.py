"""d3rlpy's fitted Q for a dropac actor, given a number of seconds. `ope_peers.py` saves the arrays.

It gets every help that applies: standardised inputs, the steps remaining, and the time limit as an ending.
"""

import json
import os
import sys
import time

import d3rlpy
import numpy as np
import torch
from d3rlpy.models import VectorEncoderFactory


def actor_of(path, mean, spread):
    saved = {name: torch.tensor(array, dtype=torch.float32) for name, array in np.load(path).items()}
    layers = [(saved[f"weight{i}"], saved[f"bias{i}"]) for i in range(sum("weight" in name for name in saved))]
    mean, spread = torch.tensor(mean), torch.tensor(spread)

    def act(observations):
        x = ((observations * spread + mean)[:, :-1] - saved["mean"]) * saved["inverse_spread"]
        x = x.clamp(-saved["limit"], saved["limit"])
        for weight, bias in layers[:-1]:
            x = torch.relu(x @ weight + bias)
        return torch.tanh(x @ layers[-1][0] + layers[-1][1]).chunk(2, 1)[0]

    return act


def fitted_q(log, actor, seconds, gamma, seed, hidden=None, scale_rewards=False, **settings):
    d3rlpy.seed(seed)
    arrays = np.load(log)
    mean, spread = arrays["observations"].mean(0), arrays["observations"].std(0)
    observations, scale = (arrays["observations"] - mean) / spread, arrays["scale"] if scale_rewards else 1.0
    rewards = (arrays["rewards"] / scale).astype(np.float32)
    dataset = d3rlpy.dataset.MDPDataset(observations, arrays["actions"], rewards, arrays["ends"])
    policy, act = d3rlpy.algos.DDPGConfig().create(), actor_of(actor, mean, spread)
    policy.build_with_dataset(dataset)
    policy.impl.predict_best_action = act
    sizes = {"encoder_factory": VectorEncoderFactory(hidden)} if hidden else {}
    fqe = d3rlpy.ope.FQE(policy, d3rlpy.ope.FQEConfig(gamma=gamma, **sizes, **settings))
    fqe.build_with_dataset(dataset)
    fqe.update(dataset.sample_transition_batch(fqe.batch_size))
    start, updates = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        fqe.update(dataset.sample_transition_batch(fqe.batch_size))
        updates += 1
    first = observations[np.roll(arrays["ends"], 1) > 0]
    value = fqe.predict_value(first, act(torch.tensor(first)).numpy()).mean() * scale
    return {"value": float(value), "updates_a_second": updates / elapsed}


torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
print(json.dumps([fitted_q(**fit) for fit in json.loads(sys.argv[1])["fits"]]))
