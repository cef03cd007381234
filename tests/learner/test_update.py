"""One update of default SAC with `dr`, against float64 NumPy that shares no code with it."""

from functools import partial

import jax
import numpy as np
import pytest

from dropac.config import Config
from dropac.data.replay import RowLayout, Rows
from dropac.inference.encoder import Encoder
from dropac.learner.learner import TARGETS, Learner
from dropac.learner.state import Minibatch, RunningStats
from dropac.learner.targets import Terms, ValueModelTerms
from dropac.learner.update import update

WINDOW, WINDOWS, RATE, TAU = 3, 4, 2e-3, 0.02


def mlp(layers, x, normalise=False):
    for weight, bias in layers[:-1]:
        x = x @ weight + bias
        x = np.maximum(x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) if normalise else x, 0)
    return x @ layers[-1][0] + layers[-1][1]


def q_of(critics, s, a):
    return np.array([mlp(critic, np.hstack([s, a]), True)[:, 0] for critic in critics])


def sample(actor, s, noise):
    mean, log_std = np.hsplit(mlp(actor, s), 2)
    latent = mean + np.exp(log_std) * noise
    return np.tanh(latent), log_pi(actor, s, latent)


def log_pi(actor, s, latent):
    mean, log_std = np.hsplit(mlp(actor, s), 2)
    density = np.exp(-((latent - mean) ** 2) / (2 * np.exp(2 * log_std))) / (np.exp(log_std) * np.sqrt(2 * np.pi))
    return np.log(density / (1 - np.tanh(latent) ** 2)).sum(1)


def numeric_gradient(loss, params):
    """Central differences, made by nudging the arrays that `loss` reads."""

    def of_leaf(leaf):
        gradient = np.zeros_like(leaf)
        for index in np.ndindex(leaf.shape):
            for sign in (1, -1):
                leaf[index] += sign * 1e-6
                gradient[index] += sign * loss() / 2e-6
                leaf[index] -= sign * 1e-6
        return gradient

    return jax.tree.map(of_leaf, params)


def assert_adam_step(before, after, gradient, rate, decay=0):
    """Adam's first moment is a tenth of its first gradient, and its first step is that gradient's sign."""
    for old, new, moment, g in zip(*map(jax.tree.leaves, (before, after.params, after.adam.mu, gradient)), strict=True):
        np.testing.assert_allclose(moment, g / 10, rtol=2e-3, atol=2e-6)
        expected = (old - rate * np.sign(g)) * (1 - rate * decay * (np.ndim(old) == 2))
        np.testing.assert_allclose(np.where(abs(g) > 1e-4, new - expected, 0), 0, atol=1e-6)


def test_one_update_matches_numpy():
    rng, n = np.random.default_rng(0), WINDOW * WINDOWS
    options = {"hidden": (5, 4), "reward_hidden": (4,), "window": WINDOW, "batch_size": n, "policy_delay": 1}
    config, layout = Config.from_options(options | {"gamma": 0.9, "trace_lambda": 0.8}), RowLayout((0, 0, 0), 2)
    learner = Learner.of(config, layout)
    state = learner.initial_state()
    drift = partial(jax.tree.map, lambda x: x + rng.normal(0, 0.1, x.shape).astype(np.float32))
    state = state._replace(
        critics=state.critics._replace(target_params=drift(state.critics.target_params)),
        models={name: each._replace(target_params=drift(each.target_params)) for name, each in state.models.items()},
    )
    packed, model_packed = rng.normal(size=(2, n, layout.width)).astype(np.float32)
    rows, model_rows = layout.unpack(packed), layout.unpack(model_packed)
    rows.terminated[:], rows.continues[:] = np.arange(n) == 1, ~np.isin(np.arange(n), [1, 6])
    noise = rng.normal(size=(2, n, 2)).astype(np.float32)
    stats = RunningStats(
        Encoder.standardising(np.full(3, 0.5), np.full(3, 2.0)), *np.float32([0.3, 1.5, 2.0, 0.25, 50])
    )
    draws = Minibatch(packed[None], noise[None], model_packed[None])
    new, metrics = jax.jit(partial(update, learner))(stats, state, draws)

    old = jax.tree.map(lambda x: np.array(x, np.float64), state)
    actor, critics, alpha = old.actor.params, old.critics.params, 0.1

    def inputs(r: Rows):
        return (r.observation - 0.5) / 2, np.tanh(r.action), (r.next_observation - 0.5) / 2

    def predicted(model, r):
        return 0.3 + 1.5 * mlp(model, np.hstack([*inputs(r), r.terminated[:, None]]))[:, 0]

    s, a, next_s = inputs(rows)
    r_hat = predicted(old.models["reward"].target_params, rows)
    reward = (r_hat + 0.25 * (rows.reward - r_hat)) / 2.0
    next_a, next_log_pi = sample(actor, next_s, noise[1])
    v_hat = q_of(old.critics.target_params, next_s, next_a).min(0) - alpha * next_log_pi
    q_hat = q_of(old.critics.target_params, next_s, np.tanh(rows.next_action)).min(0)
    c = 0.8 * np.minimum(1, np.exp(log_pi(actor, next_s, rows.next_action) - rows.next_log_mu)) ** 0.25
    returns = np.zeros(n)
    for i in reversed(range(n)):
        follows = i + WINDOWS < n and rows.continues[i]
        correction = c[i] * (returns[i + WINDOWS] - q_hat[i]) if follows else 0
        returns[i] = reward[i] + 0.9 * (1 - rows.terminated[i]) * (v_hat[i] + correction)

    def critic_loss():
        return ((q_of(critics, s, a) - returns) ** 2).mean()

    def model_loss():
        return (((predicted(old.models["reward"].params, model_rows) - model_rows.reward) / 1.5) ** 2).mean()

    def actor_loss():
        action, log_prob = sample(actor, s, noise[0])
        return (alpha * log_prob - q_of(jax.device_get(new.critics.params), s, action).min(0)).mean()

    assert metrics["critic_loss"][0] == pytest.approx(critic_loss(), rel=1e-5)
    assert_adam_step(critics, new.critics, numeric_gradient(critic_loss, critics), RATE)
    model = old.models["reward"].params
    assert_adam_step(model, new.models["reward"], numeric_gradient(model_loss, model), 0.15 * RATE, decay=50)
    assert_adam_step(actor, new.actor, numeric_gradient(actor_loss, actor), RATE)
    assert_adam_step(np.log(alpha), new.log_alpha, -sample(actor, s, noise[0])[1].mean(), RATE)
    for before, online, after in zip(*map(jax.tree.leaves, (old.critics.target_params, *new.critics[:2])), strict=True):
        np.testing.assert_allclose(after, (1 - TAU) * before + TAU * online, atol=1e-6)


@pytest.mark.parametrize(
    ("target", "algo", "expected"),
    [
        ("reward-model", "sac", [2 + 5, 2 + 5]),
        ("dr", "sac", [2 + (10 + 0.5 * (7 - 8)) / 2, 7]),
        ("dr-separate", "sac", [2 + (30 + 0.5 * (7 - 20)) / 2, 7]),
        ("peng", "sac", [2 + (10 + 0.7 * (7 - 10)) / 2, 7]),
        ("eq3.1", "sac", [5 + 1 + 5 - 3] * 2),
        ("eq3.2", "sac", [4 + 0.25 * (1 + (8 + 0.5) / 2 - 3), 4 + 0.25 * (1 + 5 - 3)]),
        ("eq3.2", "td3", [4 + (1 + (8 + 0.5) / 2 - 3), 4 + (1 + 5 - 3)]),
    ],
)
def test_each_target_on_literal_numbers(target, algo, expected):
    def both(*values):
        return [jax.numpy.full((2, 1), float(value)) for value in values]

    model = ValueModelTerms(*both(4, 5, 3, 20, 30)) if TARGETS[target].models == "reward-and-value" else None
    continues = jax.numpy.array([[1.0], [0.0]])
    terms = Terms(*both(1, 2, 0.5), continues, *both(10, 8, 0.5, np.log(0.25), np.log(1 / 16)), model)
    returns, _ = TARGETS[target].compute(terms, Config.from_options({"target": target, "algo": algo}))
    assert np.ravel(returns) == pytest.approx(expected)
