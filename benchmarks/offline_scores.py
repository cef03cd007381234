"""One default on twelve logs of locomotion: against the logs, their clones and d3rlpy, under noise, and in long runs.

    python benchmarks/offline_scores.py [clean] [noisy] [long] [--peers] [--tasks Ant-v5] [--kinds replay medium]

Each run's result is kept beside its log, so a stopped benchmark goes on. Delete the `results` folders to start again.
"""

import argparse
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harness import across_cores, hardware, interval, kept_in, peer_python, print_table, run_peer, save_for_d3rlpy
from offline_logs import KINDS, TASKS, Logs

import dropac
from dropac.envs.noise import corrupted_rewards
from dropac.envs.source import opened
from dropac.training.rollouts import play

SEEDS = (320, 321, 322)
PEERS = ("TD3+BC", "IQL", "ReBRAC")
PEER_TIME = 5
"""A peer's time, as a multiple of ours on the same log."""
EPISODES = 10
NOISE = 10
LONG_RUNS = (("Hopper-v5", "medium"), ("Hopper-v5", "replay"))


def log_of(env, kind, noise):
    log = dropac.read_log(Logs(env).path(kind))
    return replace(log, rewards=corrupted_rewards(log, f"gaussian:{noise}", 0)) if noise else log


def clean_return(act, env):
    with opened(env, {}, None) as stepper:
        return np.mean([each.clean_return for each in play(lambda _: act(stepper.values), stepper, EPISODES, 10_000)])


def ours(env, kind, noise, seed):
    """Lets the default stop by itself, with no simulator. The first seed's checkpoints are scored too."""
    log, policies, started = log_of(env, kind, noise), [], time.process_time()
    agent = dropac.SAC.from_log(log, seed=seed, device="cpu", eval_every=0)
    clone = agent.policy
    agent.learn(callback=lambda record: policies.append(agent.policy))
    result = {"seconds": time.process_time() - started, "updates": agent.num_timesteps}
    checkpoints = [policies[quarter * len(policies) // 4 - 1] for quarter in (1, 2, 3, 4)]
    score, cloned, *others = (
        clean_return(policy.act, env)
        for policy in (agent.policy, clone, *checkpoints * (seed == SEEDS[0] and not noise))
    )
    return result | {"score": score, "clone": cloned, "checkpoints": others}


def longer(env, kind, noise, seed):
    agent = dropac.SAC.from_log(log_of(env, kind, noise), seed=seed, device="cpu", eval_every=0)
    agent.learn(10 * kept(ours, env, kind, noise, seed)["updates"])
    return {"score": clean_return(agent.policy.act, env)}


def peer(env, kind, noise, name):
    import torch

    log = log_of(env, kind, noise)
    seconds = PEER_TIME * np.mean([kept(ours, env, kind, noise, seed)["seconds"] for seed in SEEDS])
    with tempfile.TemporaryDirectory() as folder:
        data, saved = save_for_d3rlpy(log, folder), str(Path(folder, "policy.pt"))
        result = run_peer("d3rlpy", "d3rlpy_offline", name=name, log=data, seconds=seconds, seed=0, policy=saved)
        actor = torch.jit.load(saved)
    return result | {"score": clean_return(lambda seen: actor(torch.tensor(seen).float()).detach().numpy(), env)}


def kept(run, env, *arguments):
    """Returns the run's result, from its file if it has one."""
    file = Logs(env).folder / "results" / "-".join(map(str, [run.__name__, *arguments]))
    warnings.simplefilter("ignore")
    return kept_in(file, run, env, *arguments)


def results(run, logs, noise, repeats):
    """Returns, for each log, each field of the results as an array over `repeats`."""
    done = iter(across_cores([partial(kept, run, *log, noise, repeat) for log in logs for repeat in repeats]))
    groups = {log: [next(done) for _ in repeats] for log in logs}
    return {
        log: {field: np.hstack([each[field] for each in group]) for field in group[0]} for log, group in groups.items()
    }


def normalised(env, score):
    scores = Logs(env).scores()
    return 100 * (score - scores["random"]) / (scores["expert"] - scores["random"])


def peer_scores(logs, noise, options):
    if not options.peers:
        return dict.fromkeys(logs, np.zeros(0))
    peer_python("d3rlpy")
    return {log: normalised(log[0], runs["score"]) for log, runs in results(peer, logs, noise, PEERS).items()}


def clean(options):
    logs = [(env, kind) for env in options.tasks for kind in options.kinds]
    own, peers = results(ours, logs, 0, SEEDS), peer_scores(logs, 0, options)
    rows, figures, selected = [], [], []
    for (env, kind), runs in own.items():
        logged, clones, scores = (normalised(env, x) for x in (Logs(env).scores()[kind], runs["clone"], runs["score"]))
        selected.append(scores[0] / max(scores[0], clones[0], *normalised(env, runs["checkpoints"])))
        figures.append([logged, clones.mean(), scores.mean(), *peers[env, kind]])
        cells = [f"{figure:.0f}" for figure in figures[-1]]
        cells[2] = interval(scores)
        rows.append([env, kind, *cells, f"{runs['updates'].mean():,.0f}", f"{runs['seconds'].mean():.0f}"])
    rows.append(["Mean", "", *(f"{mean:.1f}" for mean in np.mean(figures, 0)), "", ""])
    print_table(["Task", "Log", "Logged", "Clone", "dropac", *PEERS * options.peers, "Updates", "Seconds"], rows)
    print("The online runs end at", *(f"{normalised(env, Logs(env).scores()['online']):.0f}" for env in options.tasks))
    print(f"The policy that is kept has {np.mean(selected):.0%} of the best of the clone and four checkpoints.")


def noisy(options):
    logs = [(env, "replay") for env in options.tasks]
    own, peers = results(ours, logs, NOISE, SEEDS), peer_scores(logs, NOISE, options)
    rows = [[env, interval(normalised(env, own[env, kind]["score"])), *peers[env, kind].round()] for env, kind in logs]
    print_table([f"Replay logs at σ = {NOISE}", "dropac", *PEERS * options.peers], rows)


def long(options):
    short, extended = (results(run, LONG_RUNS, 0, SEEDS) for run in (ours, longer))
    rows = [[*log, *(interval(normalised(log[0], runs[log]["score"])) for runs in (short, extended))] for log in short]
    print_table(["Task", "Log", "Stopped by itself", "Ten times the updates"], rows)


def main():
    parts = {part.__name__: part for part in (clean, noisy, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--peers", action="store_true", help="add d3rlpy's learners, which takes five times as long")
    options = parser.parse_args()
    print(hardware())
    across_cores([Logs(env).make for env in options.tasks])
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
