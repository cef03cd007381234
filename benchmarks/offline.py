"""Learning from logs: against the logging policy, against d3rlpy's TD3+BC, and where no improvement is possible.

    python benchmarks/offline.py [control] [discrete] [null] [speed]

The speed part needs an idle machine.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harness import across_cores, hardware, interval, peer_python, print_table, run_peer, snapshots
from ope_tasks import Contextual, Sepsis

import dropac
from dropac.envs.noise import corrupted_rewards
from dropac.envs.source import opened
from dropac.inference.fields import Column, LogSchema
from dropac.inference.network import MLP, Layer
from dropac.training.rollouts import play

LOGGERS = {"Hopper-v5": 45_000, "HalfCheetah-v5": 25_000}
"""The steps of default SAC after which each logging policy was taken."""
ROWS, EPISODES = 100_000, 20


def medium_log(env, seed, std=0):
    """The log, and its mean clean return."""
    (policy,) = snapshots(env, [LOGGERS[env]])
    episodes = 1.3 * ROWS / dropac.collect(policy, env, 10, seed).lengths.mean()
    log = dropac.collect(policy, env, int(episodes), seed)
    log = log.select(log.starts[:-1] < ROWS)
    return replace(log, rewards=corrupted_rewards(log, f"gaussian:{std}", seed)), log.returns().mean()


def clean_return(act, env, seed):
    with opened(env, {}, None) as stepper:
        episodes = play(lambda _: act(stepper.values), stepper, EPISODES, 10_000 + seed)
        return np.mean([episode.clean_return for episode in episodes])


def ours(log, env, updates, seed):
    return clean_return(dropac.TD3.from_log(log, seed=seed, device="cpu").learn(updates).policy.act, env, seed)


def peer_actor(log, updates, seed):
    """d3rlpy's actor as a function of observations, and its updates a second."""
    mean, spread = log.observations.mean(0), log.observations.std(0) + 1e-3
    with tempfile.TemporaryDirectory() as folder:
        data, actor = str(Path(folder, "log.npz")), str(Path(folder, "actor.npz"))
        arrays = {"observations": (log.observations - mean) / spread, "actions": log.actions, "rewards": log.rewards}
        arrays |= {"terminals": log.terminated, "timeouts": log.truncated}
        np.savez(data, **{name: array.astype(np.float32) for name, array in arrays.items()})
        result = run_peer("d3rlpy", "d3rlpy_td3_bc", log=data, updates=updates, seed=seed, actor=actor)
        weights = list(np.load(actor).values())
    network = tuple(Layer(weight.T, bias) for weight, bias in zip(weights[::2], weights[1::2], strict=True))

    def act(observations):
        return np.tanh(MLP((256, 256), len(network[-1].bias)).apply(network, (observations - mean) / spread))

    np.testing.assert_allclose(act(log.observations[0]), result["first_action"], atol=1e-4)
    return act, result["updates_a_second"]


def d3rlpy(log, env, updates, seed):
    return clean_return(peer_actor(log, updates, seed)[0], env, seed)


def control_run(learner, env, std, updates, seed):
    log, logged = medium_log(env, seed, std)
    score = learner(log, env, updates, seed)
    print(f"{learner.__name__} {env} σ = {std} seed {seed}: {score:.0f}, logged {logged:.0f}", flush=True)
    return score, logged


def control(options):
    learners = [ours] if options.no_peer else [d3rlpy, ours]
    if d3rlpy in learners:
        peer_python("d3rlpy")
    across_cores([partial(snapshots, env, [steps]) for env, steps in LOGGERS.items()])
    runs = [(learner, env, std, options.updates) for learner in learners for env in LOGGERS for std in (0, 3)]
    results = across_cores([partial(control_run, *run, seed) for run in runs for seed in options.control_seeds])
    rows = [
        (learner.__name__, env, std, interval(seeds[:, 0]), interval(seeds[:, 1]))
        for (learner, env, std, _), seeds in zip(runs, np.reshape(results, (len(runs), -1, 2)), strict=True)
    ]
    print_table(("learner", "task", "σ", "score", "logging policy"), rows)


def bandit_run(seed):
    """The true values of the logging policy, of the learned one and of the best."""
    task, rng = Contextual(10_000), np.random.default_rng(seed)
    agent = dropac.EnergyAC.from_log(task.log(rng), seed=seed, device="cpu").learn(10_000)
    context, means, behaviour = task._draw(100_000, rng)
    chosen = means[np.arange(len(means)), agent.predict(context)[0]]
    return (means * behaviour).sum(1).mean(), chosen.mean(), means.max(1).mean()


def sepsis_run(seed, explore=0.0, episodes=10_000, updates=10_000, **settings):
    task = Sepsis.of("optimal", episodes, explore)
    log, states = task.log(np.random.default_rng(seed)), np.arange(task.mdp.states)
    # The state's number is a category, as `--categorical` would say.
    column = Column(log.schema.observation_columns[0].name, tuple(map(str, states)))
    log = log.matched_to(LogSchema((column,), log.schema.action_columns, log.schema.action_labels))
    agent = dropac.EnergyAC.from_log(log, seed=seed, device="cpu", **settings).learn(updates)
    learned = np.eye(task.mdp.actions)[agent.predict(states[:, None])[0]]
    return [task.mdp.expected_return(policy, 1.0, task.horizon) for policy in (task.behaviour, learned, task.target)]


def discrete(options):
    runs = {"contextual bandit, 10,000 rows": bandit_run, "icu-sepsis, 10,000 of the clinicians' episodes": sepsis_run}
    results = across_cores([partial(run, seed) for run in runs.values() for seed in range(options.seeds)])
    values = np.reshape(results, (len(runs), options.seeds, 3))
    rows = [
        (name, f"{v[:, 0].mean():.4f}", interval(v[:, 1], 4), f"{v[:, 2].mean():.4f}")
        for name, v in zip(runs, values, strict=True)
    ]
    print_table(("log", "logging policy", "EnergyAC", "best possible"), rows)


def null_run(seed):
    """Rewards depend on the context and on noise, never on the action. The same log trains and then scores."""
    rng, rows, is_discrete = np.random.default_rng(seed), 2000, seed % 2 == 0
    context = rng.normal(size=(rows, 4))
    action = {"action": rng.integers(3, size=rows)} if is_discrete else {"action_0": rng.uniform(-1, 1, rows)}
    table = {"obs": context, "reward": rng.normal(context[:, 0]), "action_prob": np.full(rows, 1 / (2 + is_discrete))}
    log = dropac.read_log(table | action, one_step=True)
    agent = (dropac.EnergyAC if is_discrete else dropac.TD3).from_log(log, seed=seed, device="cpu").learn(1500)
    return dropac.ope.evaluate(log, agent, seed=seed).verdict


def null(options):
    verdicts = across_cores([partial(null_run, seed) for seed in range(20 * options.seeds)])
    counts = [verdicts.count(verdict) for verdict in ("better", "worse", "cannot tell")]
    print_table(("logs", "better", "worse", "cannot tell"), [(len(verdicts), *counts)])


def speed(options):
    """Both at 2×256 units and batch 256, on the one-step target."""
    log, ratios = medium_log("Hopper-v5", 0)[0], []
    agent = dropac.TD3.from_log(log, preset="textbook", seed=0, device="cpu").learn(320)
    for _ in range(3):
        started = time.perf_counter()
        agent.learn(3200)
        ratios.append((3200 / (time.perf_counter() - started), peer_actor(log, 1000, 0)[1]))
    own, peer = np.median(ratios, 0)
    print_table(
        ("TD3+BC", "dropac", "d3rlpy", "ratio"),
        [("updates a second", f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.1f}×")],
    )


def main():
    parts = {part.__name__: part for part in (control, discrete, null, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=5, help="in the discrete part; the null part has 20 logs for each")
    parser.add_argument("--updates", type=int, default=20_000, help="for both learners, in the control part")
    parser.add_argument("--no-peer", action="store_true", help="leave out d3rlpy, which takes most of the time")
    parser.add_argument("--control-seeds", type=int, nargs="+", default=range(5, 10))
    options = parser.parse_args()
    print(hardware())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
