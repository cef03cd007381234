"""Learning from small logs: narrow ones, discrete ones, and where no improvement is possible. Then the update's speed.

    python benchmarks/offline.py [narrow] [discrete] [null] [speed] [--pendulum FILE]

FILE is the `imitation` package's test log of an expert on Pendulum. The speed part needs an idle machine.
"""

import argparse
import tempfile
import time
from functools import partial

import numpy as np
from harness import across_cores, hardware, interval, print_table, run_peer, save_for_d3rlpy
from ope_tasks import Contextual, Sepsis
from plants import Servo, ServoController

import dropac
from dropac.inference.fields import Column, LogSchema

EPISODES = 100


def narrow_run(pendulum, seed):
    """The mean return of the log, of its clone, of the policy, and of the episodes of 3,000 more steps online."""
    if pendulum:
        log, env, settings = dropac.read_log(pendulum), "Pendulum-v1", {}
    else:
        log, env, settings = dropac.collect(ServoController(), Servo, EPISODES, seed), Servo, {"history": 6}
    agent = dropac.SAC.from_log(log, env=env, seed=seed, device="cpu", eval_every=0, **settings)
    scores = [agent.evaluate(EPISODES, seed=0)["mean"], agent.learn().evaluate(EPISODES, seed=0)["mean"]]
    records = []
    agent.learn(3000, env=env, callback=records.append)
    online = np.mean([record["clean_return"] for record in records if record["kind"] == "episode"])
    return log.returns().mean(), *scores, online


def narrow(options):
    logs = {"A PD controller on Servo": None} | (
        {"An expert on Pendulum": options.pendulum} if options.pendulum else {}
    )
    rows = []
    for name, file in logs.items():
        scores = across_cores([partial(narrow_run, file, 300 + seed) for seed in range(options.seeds)])
        rows.append([name, *(interval(each, 1) for each in np.transpose(scores))])
    print_table(("log", "logged", "clone", "dropac", "going online"), rows)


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


def peer_speed(log):
    with tempfile.TemporaryDirectory() as folder:
        data = save_for_d3rlpy(log, folder)
        return run_peer("d3rlpy", "d3rlpy_td3_bc", log=data, updates=1000, seed=0)["updates_a_second"]


def speed(options):
    """Both at 2×256 units and batch 256, on the one-step target."""
    log, ratios = dropac.collect("uniform", "Hopper-v5", 1000), []
    agent = dropac.TD3.from_log(log, preset="textbook", seed=0, device="cpu").learn(320)
    for _ in range(3):
        started = time.perf_counter()
        agent.learn(3200)
        ratios.append((3200 / (time.perf_counter() - started), peer_speed(log)))
    own, peer = np.median(ratios, 0)
    print_table(
        ("TD3+BC", "dropac", "d3rlpy", "ratio"),
        [("updates a second", f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.1f}×")],
    )


def main():
    parts = {part.__name__: part for part in (narrow, discrete, null, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=5, help="the null part has 20 logs for each")
    parser.add_argument("--pendulum", metavar="FILE")
    options = parser.parse_args()
    print(hardware())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
