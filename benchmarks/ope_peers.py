"""dropac's recommended value against d3rlpy's fitted Q, on logs of five policies of different skill.

python benchmarks/ope_peers.py [--parts accuracy speed] [--seeds 3]

The speed part needs a quiet machine.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import across_cores, hardware, interval, peer_python, print_table, run_peer, snapshots
from scipy.stats import spearmanr

import dropac
from dropac.ope import networks
from dropac.ope.episodes import continues, returns_to_go, steps_left
from dropac.ope.networks import FittedQ
from dropac.ope.policies import decide

GAMMA = 0.99
STEPS = {"Pendulum-v1": [1500, 2500, 3000, 3500, 6000], "Hopper-v5": [2000, 5000, 10_000, 20_000, 60_000]}
EPISODES = {"Pendulum-v1": 50, "Hopper-v5": 80}
"""Of each policy in a log, for about 50,000 steps in all."""
TRUTH_EPISODES = {"Pendulum-v1": 1000, "Hopper-v5": 50}
PEERS = {
    "d3rlpy, its defaults": {},
    # Its defaults back the value up once in 100 updates, which gets nowhere in a few seconds.
    "d3rlpy, tuned": {
        "hidden": networks.HIDDEN,
        "batch_size": 100,
        "learning_rate": 2e-3,
        "target_update_interval": 5,
        "scale_rewards": True,
    },
}


def mixed_log(env, seed):
    """Sampled actions of every policy, of which a tenth are uniform."""
    policies = enumerate(snapshots(env, STEPS[env]))
    logs = [dropac.collect(policy, env, EPISODES[env], seed=10 * seed + i, explore=0.1) for i, policy in policies]
    fields = {"obs": "observations", "action": "actions", "reward": "rewards", "action_logp": "log_propensities"}
    fields |= {"terminated": "terminated", "truncated": "truncated"}
    return dropac.read_log({name: np.concatenate([getattr(log, own) for log in logs]) for name, own in fields.items()})


def true_value(env, policy):
    total = 0.0
    with gym.make(env) as task:
        for episode in range(TRUTH_EPISODES[env]):
            observation, discount, done = task.reset(seed=episode)[0], 1.0, False
            while not done:
                observation, reward, terminated, truncated, _ = task.step(policy.predict(observation)[0])
                total, discount, done = total + discount * reward, discount * GAMMA, terminated or truncated
    return total / TRUTH_EPISODES[env]


def peer_fits(log, fits, seed):
    """Runs d3rlpy once for each (policy, seconds, settings)."""
    with tempfile.TemporaryDirectory() as folder:
        common = {"log": str(Path(folder, "log.npz")), "gamma": GAMMA, "seed": seed}
        np.savez(
            common["log"],
            observations=np.column_stack([log.observations, steps_left(log)]).astype(np.float32),
            actions=fits[0][0].spaces.actions.to_unit(log.actions).astype(np.float32),
            rewards=log.rewards,
            ends=1.0 * ~continues(log),
            scale=returns_to_go(log, GAMMA).std(),
        )
        arguments = []
        for place, (policy, seconds, settings) in enumerate(fits):
            path = str(Path(folder, f"{place}.npz"))
            layers = {
                f"{name}{i}": part for i, layer in enumerate(policy.actor) for name, part in layer._asdict().items()
            }
            np.savez(path, **layers, **{name: getattr(policy.encoder, name) for name in policy.encoder._fields[:3]})
            arguments.append(common | settings | {"actor": path, "seconds": seconds})
        return run_peer("d3rlpy", "d3rlpy_fitted_q", fits=arguments)


def estimates(env, seed):
    """Each method's five values. d3rlpy gets the time that dropac took for all its estimators and intervals."""
    log, policies, results, seconds = mixed_log(env, seed), snapshots(env, STEPS[env]), [], []
    for policy in policies:
        start = time.perf_counter()
        results.append(dropac.ope.evaluate(log, policy, GAMMA, seed=seed))
        seconds.append(time.perf_counter() - start)
    fits = [(*pair, settings) for settings in PEERS.values() for pair in zip(policies, seconds, strict=True)]
    peers = np.reshape([fit["value"] for fit in peer_fits(log, fits, seed)], (len(PEERS), -1))
    own = {"dropac": [each.value for each in results], "PDIS": [each.estimates["pdis"].value for each in results]}
    return own | dict(zip(PEERS, peers, strict=True)), np.mean(seconds)


def accuracy(env, seeds):
    truth = np.array(across_cores([partial(true_value, env, policy) for policy in snapshots(env, STEPS[env])]))
    runs, seconds = zip(*across_cores([partial(estimates, env, seed) for seed in seeds]), strict=True)
    rows = [["truth", *truth.round(1), "", "", ""]]
    for method in runs[0]:
        values = np.array([run[method] for run in runs])
        errors = np.sqrt(np.square(values - truth).mean(1))
        ranks = [spearmanr(row, truth).statistic for row in values]
        target = "RMSE below d3rlpy's and half of PDIS's; Spearman ≥ 0.9" if method == "dropac" else ""
        spearman = f"{np.mean(ranks):.2f} (lowest {min(ranks):.2f})"
        rows.append([method, *(f"{value:.4g}" for value in values.mean(0)), interval(errors, 1), spearman, target])
    print(f"\n{env}, γ = {GAMMA}, {len(seeds)} logs, {np.mean(seconds):.1f} s for each policy\n")
    print_table(["", *(f"{count:,} steps" for count in STEPS[env]), "RMSE", "Spearman", "target"], rows)


def speed(seconds=10):
    """Both draw their own minibatches. dropac asks the policy for its actions once, which is timed too."""
    env, rng, rows = "Hopper-v5", np.random.default_rng(0), []
    log, policy = mixed_log(env, 0), snapshots(env, STEPS[env])[-1]
    for hidden, blocks in ((networks.HIDDEN, 1500), ((256, 256), 150)):
        for count in (1, blocks):  # The first pass compiles.
            start = time.perf_counter()
            fit = FittedQ(log, decide(log, policy, False, rng), GAMMA, "cpu", None)
            fit.model = fit.model._replace(mlp=replace(fit.model.mlp, hidden=hidden))
            fit.iterate(fit.initial(rng), np.arange(len(log)), rng, count)
        own = blocks * networks.BLOCK / (time.perf_counter() - start)
        settings = {"hidden": hidden, "batch_size": networks.BATCH}
        peer = peer_fits(log, [(policy, seconds, settings)], 0)[0]["updates_a_second"]
        rows.append(
            [f"2×{hidden[0]}, batch {networks.BATCH}", f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.1f}×", "≥ 3×"]
        )
    print()
    print_table(["Fitted Q on Hopper, updates a second", "dropac", "d3rlpy", "ratio", "target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["accuracy", "speed"], default=["accuracy", "speed"])
    parser.add_argument("--seeds", type=int, default=3, help="logs of each task")
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    print(hardware())
    peer_python("d3rlpy")
    if "accuracy" in options.parts:
        for env in STEPS:
            accuracy(env, range(options.first_seed, options.first_seed + options.seeds))
    if "speed" in options.parts:
        speed()


if __name__ == "__main__":
    main()
