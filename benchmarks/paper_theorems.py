"""The variance recursion, the gradient's bias and the optimality gap, on random tabular MDPs."""

import numpy as np
from harness import interval, print_table
from paper_equations import size, spread
from paper_theory import Estimation, enumerated_moments, gap_bound, optimality_gaps, recursive_variance
from scipy.special import softmax

from dropac.envs.exact import TabularMDP
from dropac.learner.actors import energy_target

GAMMA = 0.9


def variance():
    """Prints the printed and the corrected variance recursions, as ratios to the exact variance."""
    off_policy = [Estimation.random(seed) for seed in range(100)]
    cases = {"off-policy": off_policy, "on-policy": [p._replace(behaviour=p.policy) for p in off_policy]}
    rows = []
    for name, problems in cases.items():
        means, variances = np.array([enumerated_moments(problem) for problem in problems]).T
        bias = size(means - [p.mdp.expected_return(p.policy, p.gamma, p.horizon) for p in problems])
        ratios = ([recursive_variance(p, power) for p in problems] / variances for power in (2, 4))
        rows.append([name, f"{bias:.3g}", *map(spread, ratios)])
    print_table(["episodes", "bias of A.1", "corrected ÷ enumerated", "printed ÷ enumerated"], rows)


def gradient_bias():
    """Prints the policy gradient's bias, and how far two formulas for it are from the truth."""
    rows = []
    for name, error in (("R̂ and the critic exact", 0.0), ("each wrong by 0.1", 0.1)):
        measured, corrected, printed = np.array([_gradient_biases(seed, error) for seed in range(100)]).T
        rows.append([name, *map(spread, (measured, corrected, printed))])
    print_table(["models", "bias", "error of the corrected formula", "error of 5.2"], rows)


def _gradient_biases(seed, error):
    """Returns each as a share of the true gradient, which comes from finite differences of the exact return."""
    mdp = TabularMDP.random(seed)
    rng = np.random.default_rng([seed, 1])
    logits, reward_error, critic_error = rng.normal(size=(3, *mdp.rewards.shape))
    policy = softmax(logits, -1)
    reward_error *= error
    critic_error *= error
    nudges = 1e-4 * np.eye(logits.size).reshape(-1, *logits.shape)
    up, down = np.array([[mdp.expected_return(softmax(logits + s * n, -1), GAMMA) for n in nudges] for s in (1, -1)])
    truth = ((up - down) / 2e-4).reshape(logits.shape)
    chain = np.einsum("sa,sat->st", policy, mdp.transitions)
    visits = np.linalg.solve(np.eye(mdp.states) - GAMMA * chain.T, mdp.start)

    def scored(signal):
        return visits[:, None] * policy * (signal - (policy * signal).sum(-1, keepdims=True))

    def ahead(table):
        return GAMMA * mdp.transitions @ (policy * table).sum(-1)

    # Q̂(s, π(s)) − V̂(s) does not depend on the action, so it drops out of every score.
    critic = mdp.q(policy, GAMMA) + critic_error
    bias = scored(mdp.rewards + reward_error + ahead(critic)) - truth
    formulas = (0, scored(reward_error + ahead(critic_error)), scored(reward_error + ahead(critic)))
    return [round(np.linalg.norm(bias - formula) / np.linalg.norm(truth), 6) for formula in formulas]


def rate():
    """Prints how fast the optimality gap falls with the number of rounds, and how often its bound holds."""
    mdps = [TabularMDP.random(seed) for seed in range(20)]
    all_rounds = (256, 1024, 4096)
    rows = []
    for beta in (0.1, 1.0):
        runs = [[optimality_gaps(mdp, GAMMA, beta, rounds) for rounds in all_rounds] for mdp in mdps]
        bounds = np.array([[gap_bound(mdp, GAMMA, beta, rounds) for rounds in all_rounds] for mdp in mdps])
        first, mean, last = np.array([[(gaps[0], gaps.mean(), gaps[-1]) for gaps in run] for run in runs]).T
        slopes = np.polyfit(np.log(all_rounds), np.log(mean), 1)[0]
        counts = (f"{np.sum(gap <= bounds.T)} of {bounds.size}" for gap in (mean, first))
        rows.append([beta, interval(slopes, 2), interval(100 * last[-1] / first[-1], 2), *counts])
    print_table(["β", "slope", "last gap, % of first", "bound holds", "bound exceeds the first gap"], rows)


def injected_error():
    """Prints the last optimality gap, as a percentage of the first, with errors added to each round."""

    def fresh_critic_error(level, rng):
        return lambda energy, q, k: energy_target(energy, rng.normal(q, level), k)

    def lasting_critic_error(level, rng):
        error = rng.normal(0, level, mdps[0].rewards.shape)
        return lambda energy, q, k: energy_target(energy, q + error, k)

    def regression_error(level, rng):
        return lambda energy, q, k: rng.normal(energy_target(energy, q, k), level)

    def last_gaps(rules):
        runs = [optimality_gaps(mdp, GAMMA, 0.1, 1024, rule) for mdp, rule in zip(mdps, rules, strict=True)]
        return interval([100 * gaps[-100:].mean() / gaps[0] for gaps in runs], 1)

    mdps = [TabularMDP.random(seed) for seed in range(20)]
    levels = (0.001, 0.01, 0.1)
    kinds = {
        "critic, fresh": fresh_critic_error,
        "critic, lasting": lasting_critic_error,
        "regression": regression_error,
    }
    rows = [
        [name, *(last_gaps(kind(level, np.random.default_rng([i, 1])) for i in range(len(mdps))) for level in levels)]
        for name, kind in kinds.items()
    ]
    print_table(["error", *levels], rows)
    print(f"\nWith no error: {last_gaps([energy_target] * len(mdps))}")
    print(f"With C.3's minus sign: {last_gaps([lambda energy, q, k: energy_target(-energy, q, k)] * len(mdps))}")
