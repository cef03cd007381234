"""The speed of d3rlpy's TD3+BC at its defaults. Prints one JSON line."""

import json
import os
import sys
import time

import d3rlpy
import numpy as np
import torch


def train(log, updates, seed):
    d3rlpy.seed(seed)
    arrays = np.load(log)
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    algorithm = d3rlpy.algos.TD3PlusBCConfig().create()
    algorithm.build_with_dataset(dataset)
    algorithm.update(dataset.sample_transition_batch(algorithm.batch_size))
    started = time.perf_counter()
    for _ in range(updates):
        algorithm.update(dataset.sample_transition_batch(algorithm.batch_size))
    return {"updates_a_second": updates / (time.perf_counter() - started)}


torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
print(json.dumps(train(**json.loads(sys.argv[1]))))
