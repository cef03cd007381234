"""The claims that are about networks, measured with dropac's own update on a noisy tabular task."""

import math
import tempfile
from pathlib import Path

import numpy as np
from harness import interval, print_table
from scipy.special import softmax

import dropac
from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.diagnostics import diagnose
from dropac.diagnostics.learners import TargetLearner, replay_of
from dropac.diagnostics.simulator import Simulator
from dropac.envs.exact import TabularEnv, TabularMDP
from dropac.envs.stepping import PlainStepper
from dropac.inference.encoder import Encoder
from dropac.inference.network import Layer
from dropac.learner.learner import Learner
from dropac.learner.state import RunningStats
from dropac.training.exploration import Actor

GAMMA = 0.8
STATES, ACTIONS = 6, 3
LAYOUT = RowLayout((STATES,), ACTIONS, discrete=True)
ONE_HOT = Encoder.identity(LAYOUT.categories)
SMALL = {"gamma": GAMMA, "hidden": (32, 32), "reward_hidden": (32,), "batch_size": 32, "device": "cpu"}
TRAINING = SMALL | {"noise": "gaussian:1", "learning_starts": 500, "eval_episodes": 0}
TASK = "dropac/Tabular-v0"


def evaluation_error():
    """Prints lemma 4.4's error: T updates on T transitions, with steps in proportion to 1/√T, from its least T."""
    lengths = (1600, 6400, 25_600)
    mdps = [TabularMDP.random(seed) for seed in range(5)]
    logs = [_off_policy_rows(mdp, seed, max(lengths)) for seed, mdp in enumerate(mdps)]
    rows = []
    for target in ("td", "dr"):
        errors = np.array([_squared_errors(target, updates, mdps, logs) for updates in lengths])
        slopes = np.polyfit(np.log(lengths), np.log(errors), 1)[0]
        rows.append([f"`{target}`", *np.median(1000 * errors, 1).round(1), interval(slopes, 2)])
    print_table(["median MSE × 1,000", *(f"T = {updates:,}" for updates in lengths), "slope"], rows)


def _off_policy_rows(mdp, seed, steps):
    logits = Layer(np.random.default_rng([seed, 1]).normal(0, 0.5, (STATES, ACTIONS)), np.zeros(ACTIONS))
    stepper = PlainStepper([TabularEnv(mdp, reward_noise=1.0)])
    learner = Learner.of(Config.from_options({"algo": "energy"}), LAYOUT)
    replay, _ = Simulator(stepper, learner, Actor((logits,), ONE_HOT)).collect(seed, steps)
    return replay.rows


def _squared_errors(target, updates, mdps, logs):
    """Evaluates a new energy policy, which is uniform. It has one critic, because a minimum of two is biased."""
    options = {"algo": "energy", "target": target, "n_critics": 1, "tau": 0.05, "policy_delay": 1}
    learner = Learner.of(Config.from_options(SMALL | options | {"learning_rate": 0.1 / math.sqrt(updates)}), LAYOUT)
    stats = RunningStats(ONE_HOT, *np.float32([0, 1, 1, 0]))
    untrained = TargetLearner(learner, learner.initial_state(), stats, held_out=np.zeros((2, 0)))
    errors = []
    for mdp, log in zip(mdps, logs, strict=True):
        critics = untrained.refit(replay_of(LAYOUT, log[:updates]), updates).critics.target_params
        truth = mdp.q(np.full((STATES, ACTIONS), 1 / ACTIONS), GAMMA)
        errors.append(np.mean((learner.critic.network.min_q(critics, np.eye(STATES), None) - truth) ** 2))
    return errors


def variance_reduction():
    """Prints each target's bias and variance, as `diagnose` measures them on five runs."""
    targets = ("td", "dr-raw", "reward-model", "dr", "dr-separate")
    found = []
    for seed in range(5):
        with tempfile.TemporaryDirectory() as out:
            with dropac.EnergyAC(TASK, seed=seed, out=Path(out, "run"), **TRAINING) as agent:
                agent.learn(4000)
            found.append(diagnose(Path(out, "run"), targets=targets, seed=seed).targets)
    columns = ("variance", "rms_bias", "mse", "gradient_variance")
    rows = [[f"`{t}`", *(interval([getattr(run[t], c) for run in found], 2) for c in columns)] for t in targets]
    print_table(["target", "variance", "RMS bias", "MSE", "gradient's variance"], rows)


def minibatches():
    """Prints the learned policy's exact optimality gap, as a share of a uniform policy's. Seeds are paired."""
    gaps = {batch: np.array([_learned_gap(seed, batch) for seed in range(10)]) for batch in ("separate", "shared")}
    gaps["separate less shared"] = gaps["separate"] - gaps["shared"]
    print_table(["minibatches", "gap, %"], [[name, interval(100 * values, 1)] for name, values in gaps.items()])


def _learned_gap(seed, model_batch):
    with dropac.EnergyAC(TASK, seed=seed, target="dr-separate", model_batch=model_batch, **TRAINING) as agent:
        learned = softmax(agent.learn(4000).policy.head(np.arange(STATES, dtype=np.float32)[:, None]).astype(float), -1)
    mdp = TabularMDP.random()
    best = mdp.start @ mdp.optimal_q(GAMMA).max(-1)
    uniform = np.full_like(learned, 1 / ACTIONS)
    return (best - mdp.expected_return(learned, GAMMA)) / (best - mdp.expected_return(uniform, GAMMA))
