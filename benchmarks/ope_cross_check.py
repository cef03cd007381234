"""dropac's estimators against SCOPE-RL's, on the same logs and the same Q̂.

python benchmarks/ope_cross_check.py [--logs 5]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import print_table, run_peer
from ope_tasks import Tabular

import dropac

TASKS = {
    "bandit": Tabular.random(3, 500, 1, termination=1.0),
    "20 steps": Tabular.random(1, 200, 20),
    "uneven, γ 0.9": Tabular.random(1.5, 200, 15, termination=0.2, gamma=0.9),
}


def padded(log, values, fill):
    """SCOPE-RL needs episodes of one length. A finished one goes on with ratio 1, reward 0 and Q̂ = 0."""
    table = np.full((log.n_episodes, log.lengths.max(), *values.shape[1:]), fill, values.dtype)
    table[np.repeat(np.arange(log.n_episodes), log.lengths), log.steps] = values
    return table.reshape(-1, *values.shape[1:])


def case(task, rng, path):
    """dropac's estimates, and the arguments with which the peer finds its own."""
    log = task.log(rng)
    q = task.mdp.q(task.target, task.gamma, task.horizon) + rng.normal(0, 0.3, task.target.shape)
    states, uniform = log.observations[:, 0].astype(int), 1 / task.mdp.actions
    np.savez(
        path,
        action=padded(log, log.actions, 0),
        reward=padded(log, log.rewards, 0),
        pscore=padded(log, np.exp(log.log_propensities), uniform),
        evaluation_policy_action_dist=padded(log, task.target[states], uniform),
        state_action_value_prediction=padded(log, q[states], 0),
    )
    result = dropac.ope.evaluate(log, task.policy, task.gamma, q_function=lambda s, a: q[s[:, 0].astype(int), a])
    return result.estimates, {"path": str(path), "steps": result.horizon, "gamma": task.gamma}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=5, help="for each task")
    logs, rng = parser.parse_args().logs, np.random.default_rng(1000)
    with tempfile.TemporaryDirectory() as folder:
        tasks = [task for task in TASKS.values() for _ in range(logs)]
        ours, cases = zip(*(case(task, rng, Path(folder, f"{i}.npz")) for i, task in enumerate(tasks)), strict=True)
        theirs = run_peer("scope-rl", "scope_rl_estimators", cases=cases)
    names = list(theirs[0])
    gaps = [[abs(own[name].value / peer[name] - 1) for name in names] for own, peer in zip(ours, theirs, strict=True)]
    largest = np.reshape(gaps, (len(TASKS), logs, -1)).max(1)
    rows = [[task, *(f"{gap:.0e}" for gap in row), "< 1e-8"] for task, row in zip(TASKS, largest, strict=True)]
    print_table(["Largest relative difference", *names, "target"], rows)


if __name__ == "__main__":
    main()
