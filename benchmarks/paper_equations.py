"""The critic equations, solved exactly: dropac's own targets, averaged over every two-step window of an MDP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import print_table

from dropac.config import Config
from dropac.envs.exact import TabularMDP
from dropac.learner.learner import TARGETS
from dropac.learner.targets import Regression, Terms, ValueModelTerms

STATES, ACTIONS = 5, 3
GAMMA = 0.9
MDPS = 100
UNCAPPED = {"ratio_cap": float("inf"), "ratio_power": 1.0}


class Task(NamedTuple):
    transitions: np.ndarray
    rewards: np.ndarray
    q: np.ndarray
    policy: np.ndarray
    behaviour: np.ndarray
    believed_behaviour: np.ndarray
    model: np.ndarray
    """Q̂"""
    denoised: np.ndarray
    """R̂ + η (R − R̂)"""


def random_task(seed):
    """Returns an off-policy task with exact ratios and rewards, and a Q̂ with standard normal errors."""
    mdp = TabularMDP.random(seed, STATES, ACTIONS)
    rng = np.random.default_rng([seed, 1])
    policy, behaviour = rng.dirichlet(np.full(ACTIONS, 3.0), (2, STATES))
    q = mdp.q(policy, GAMMA)
    return Task(mdp.transitions, mdp.rewards, q, policy, behaviour, behaviour, rng.normal(q), mdp.rewards)


def mean_target(compute, config, logged_next, task, critic):
    """Returns E[target | s, a]. With `logged_next`, a′ comes from μ; otherwise the target bootstraps from π."""
    s0, a0, s1, a1, s2 = np.indices((STATES, ACTIONS, STATES, ACTIONS, STATES)).reshape(5, -1)
    chance = task.transitions[s0, a0, s1] * task.behaviour[s1, a1] * task.transitions[s1, a1, s2]
    # The window's last row has no next action, so any may stand in.
    here = (np.array([s0, s1]), np.array([a0, a1]))
    there = (np.array([s1, s2]), np.array([a1, a1]))
    ones = np.ones_like(s0)
    value, model_value = ((task.policy * table).sum(-1) for table in (critic, task.model))
    log_ratio = jnp.log(task.policy / task.believed_behaviour)
    model = task.model
    terms = Terms(
        reward=task.rewards[here],
        denoised_reward=task.denoised[here],
        discount=GAMMA * jnp.array([ones, ones]),
        continues=jnp.array([ones * logged_next, ones * 0]),
        next_value=value[there[0]],
        next_q=critic[there],
        entropy_bonus=0.0,
        log_ratio=log_ratio[here],
        next_log_ratio=log_ratio[there],
        model=ValueModelTerms(model[here], *[model_value[here[0]]] * 2, model[there], model_value[there[0]]),
    )
    separate = TARGETS[config.target].models == "reward-and-value"
    returns = compute(terms if separate else terms._replace(model=None), config).returns[0]
    return (chance * returns).reshape(STATES, ACTIONS, -1).sum(-1)


def solver(target, logged_next=True, compute=None, **settings):
    """Returns a function from a task to: the target's fixed point, whether iterating reaches it, its bias at Q^π."""
    config = Config.from_options({"target": target} | settings)
    compute = compute or TARGETS[target].compute

    @jax.jit
    def affine(task):
        def mean(critic):
            return mean_target(compute, config, logged_next, task, critic)

        return jax.jacfwd(mean)(task.q).reshape(task.q.size, -1), mean(task.q) - task.q

    def solve(task):
        with jax.enable_x64(True):
            slope, bias = map(np.array, affine(task))
        point = task.q + np.linalg.solve(np.eye(bias.size) - slope, bias.ravel()).reshape(bias.shape)
        return point, np.abs(np.linalg.eigvals(slope)).max() < 1, bias

    return solve


def appendix_a_1(terms, config):
    """V̂(s) + ρ [r + γ Q(s′, a′) − Q̂(s, a)]"""
    correction = terms.reward + terms.discount * terms.next_q - terms.model.q
    return Regression(terms.model.value + jnp.exp(terms.log_ratio) * correction)


def size(error):
    """Returns the largest absolute error, or 0 if it is only rounding."""
    largest = np.abs(error).max()
    return largest if largest > 1e-9 else 0.0


def spread(sizes):
    """Returns the median and the largest as text. The only sampling error is in the choice of MDPs."""
    return f"{np.median(sizes):.3g} ({max(sizes):.3g})"


def fixed_points():
    """Prints where each reading of the paper's critic equations converges."""

    def true_q(task):
        return task.q

    def with_advantage(task):
        return task.q + task.model - (task.policy * task.model).sum(-1, keepdims=True)

    def state_value(task):
        return (task.policy * task.q).sum(-1, keepdims=True)

    a_1 = solver("eq3.2", compute=appendix_a_1)
    readings = {
        "`td`": (solver("td"), true_q),
        "3.1": (solver("eq3.1"), true_q),
        "3.2, ρ = 1, a′ from π": (solver("eq3.2", False, algo="td3"), with_advantage),
        "3.2, ρ uncapped, a′ from π": (solver("eq3.2", False, **UNCAPPED), None),
        "3.2, ρ capped at 1, a′ logged (`eq3.2`)": (solver("eq3.2"), None),
        "A.1 as a target for Q": (a_1, None),
        "A.1 as a target for Q, Q̂ exact": (lambda task: a_1(task._replace(model=task.q)), state_value),
        "`dr`": (solver("dr"), true_q),
        "`dr-separate`, ρ uncapped": (solver("dr-separate", **UNCAPPED), true_q),
        "`dr-separate`, default trace": (solver("dr-separate"), None),
        "`peng`": (solver("peng"), None),
    }
    tasks = [random_task(seed) for seed in range(MDPS)]
    rows = []
    for name, (solve, claimed) in readings.items():
        points, stable, _ = zip(*map(solve, tasks), strict=True)
        solved = list(zip(points, tasks, strict=True))
        off_claim = claimed and f"{max(size(point - claimed(task)) for point, task in solved):.3g}"
        same_best = np.mean([point.round(9).argmax(-1) == task.q.argmax(-1) for point, task in solved])
        distance = spread([size(point - task.q) for point, task in solved])
        rows.append([name, distance, off_claim or "", f"{same_best:.0%}", f"{sum(stable)} of {MDPS}"])
    print_table(["reading", "distance from Q^π", "from its closed form", "best action kept", "stable"], rows)


def double_robustness():
    """Prints each target's bias when Q̂, the ratios or both are wrong."""

    def wrong_ratios(task):
        return task._replace(believed_behaviour=np.roll(task.behaviour, 1, -1))

    tasks = [random_task(seed) for seed in range(MDPS)]
    cases = {
        "Q̂ wrong": tasks,
        "ρ wrong": [wrong_ratios(task._replace(model=task.q)) for task in tasks],
        "both wrong": [wrong_ratios(task) for task in tasks],
    }
    solvers = {"3.2": solver("eq3.2", False, **UNCAPPED), "`dr-separate`": solver("dr-separate", **UNCAPPED)}
    rows = [
        [name, *(spread([size(solve(task)[2]) for task in case]) for case in cases.values())]
        for name, solve in solvers.items()
    ]
    print_table(["bias of", *cases], rows)


def reward_error():
    """Prints how an error in R̂ moves the fixed point, beside its formula and its bound."""
    rows = []
    for target in ("reward-model", "dr"):
        solve = solver(target)
        off_formula, shares = [], []
        for seed in range(MDPS):
            task = random_task(seed)
            misfit = np.random.default_rng([seed, 2]).normal(0, 0.1, (STATES, ACTIONS))
            shift = solve(task._replace(denoised=task.rewards + misfit))[0] - task.q
            predicted = TabularMDP(task.transitions, misfit, np.eye(STATES)[0]).q(task.policy, GAMMA)
            off_formula.append(size(shift - predicted))
            shares.append(size(shift) / (size(misfit) / (1 - GAMMA)))
        rows.append([f"`{target}`, η = 0", f"{max(off_formula):.3g}", spread(shares)])
    print_table(["target", "shift less (I − γP^π)⁻¹(R̂ − R)", "shift over the bound"], rows)
