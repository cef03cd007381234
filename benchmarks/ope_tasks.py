"""Tasks with known values for the off-policy benchmarks. Their logs are drawn for all episodes at once."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import gymnasium as gym
import numpy as np
from scipy.special import softmax
from scipy.stats import norm

import dropac
from dropac.envs.exact import LinearQuadratic, TabularMDP


def played(step, state, horizon, propensities=True, cut=None):
    """Returns the log of episodes that start in these states.

    `step` maps states to actions, their probabilities, rewards, next states and which episodes end. `cut` maps
    states to the episodes of which the export holds no later row.
    """
    episode, rows = np.arange(len(state)), []
    for time in range(horizon):
        action, probability, reward, following, ended = step(state)
        rows.append((episode, np.full(len(episode), time), state, action, probability, reward, ended))
        last = ended if cut is None else ended | cut(state)
        episode, state = episode[~last], following[~last]
    names = ["episode", "step", "obs", "action", "action_prob", "reward", "terminated"]
    columns = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return dropac.read_log({name: column for name, column in columns.items() if propensities or name != "action_prob"})


def choose(probabilities, rng):
    cumulative = probabilities.cumsum(1)
    return (cumulative < rng.random((len(probabilities), 1)) * cumulative[:, -1:]).sum(1)


@dataclass
class Tabular:
    mdp: TabularMDP
    behaviour: np.ndarray
    target: np.ndarray
    episodes: int
    horizon: int
    click_rate: float | None = None
    """If set, a reward is 0 or 1, with this times the task's reward for its mean. Otherwise it has Gaussian noise."""
    gamma: float = 1.0
    propensities: bool = True
    cut_rate: float | np.ndarray = 0.0
    """The chance that the export cuts an episode short after a step: one number, or one for each state."""
    stochastic = False

    @classmethod
    def random(cls, shift, episodes, horizon, termination=0.0, actions=3, **options):
        """The target leans `shift` further toward high rewards than the behaviour does."""
        mdp = TabularMDP.random(seed=1, states=10, actions=actions, termination=termination)
        logits = np.random.default_rng(2).normal(0, 0.5, mdp.rewards.shape)
        behaviour, target = (softmax(logits + sign * shift * mdp.rewards / 2, 1) for sign in (-1, 1))
        return cls(mdp, behaviour, target, episodes, horizon, **options)

    def policy(self, observations):
        return self.target[observations[:, 0].astype(int)]

    def truth(self):
        return self.mdp.expected_return(self.target, self.gamma, self.horizon) * (self.click_rate or 1)

    def effective_size(self):
        """Episodes over the mean squared weight."""
        squared = np.divide(self.target**2, self.behaviour, np.zeros_like(self.target), where=self.target > 0)
        moment = np.ones(self.mdp.states)
        kept = 1 - np.reshape(self.cut_rate, (-1, 1))
        for steps in range(self.horizon):
            goes_on = self.mdp.continuing.sum(2)
            ahead = self.mdp.continuing @ moment / (kept if steps else 1)
            moment = (squared * (1 - goes_on + ahead)).sum(1).clip(max=1e100)
        return self.episodes / (self.mdp.start @ moment)

    def reward(self, state, action, following, rng):
        mean = self.mdp.rewards[state, action]
        return (
            rng.normal(mean, 0.5) if self.click_rate is None else 1.0 * (rng.random(len(mean)) < self.click_rate * mean)
        )

    def log(self, rng):
        def step(state):
            action = choose(self.behaviour[state], rng)
            following = choose(self.mdp.transitions[state, action], rng)
            ended = rng.random(len(state)) < self.mdp.termination[state, action, following]
            return action, self.behaviour[state, action], self.reward(state, action, following, rng), following, ended

        def cut(state):
            return rng.random(len(state)) < np.broadcast_to(self.cut_rate, self.mdp.states)[state]

        start = rng.choice(self.mdp.states, self.episodes, p=self.mdp.start)
        return played(step, start, self.horizon, self.propensities, cut)


class Sepsis(Tabular):
    """The `icu-sepsis` MDP (Choudhary, Gupta & Thomas 2024), which pays 1 for reaching its state of survival."""

    SURVIVAL = 714

    @classmethod
    def of(cls, target, episodes, explore):
        import icu_sepsis  # noqa: F401 (importing it registers the id)

        env = gym.make("Sepsis/ICU-Sepsis-v2").unwrapped
        moves, rewards = env.dynamics["tx_mat"], env.dynamics["r_mat"]
        mdp = TabularMDP(moves, (moves * rewards).sum(2), env.dynamics["d_0"], np.arange(len(moves)) >= 713)
        uniform = np.full(mdp.rewards.shape, 1 / mdp.actions)
        clinicians = np.where(env.expert_policy.any(1, keepdims=True), env.expert_policy, uniform)
        optimal = np.eye(mdp.actions)[mdp.optimal_q(1.0, 200).argmax(1)]
        policies = {"uniform": uniform, "clinicians": clinicians, "optimal": optimal}
        return cls(mdp, (1 - explore) * clinicians + explore * uniform, policies[target], episodes, horizon=200)

    def reward(self, state, action, following, rng):
        return 1.0 * (following == self.SURVIVAL)


@dataclass
class Contextual:
    """A bandit with continuous contexts, five actions, and a deterministic target."""

    episodes: int
    horizon, gamma, stochastic = 1, 1.0, False
    weights = np.random.default_rng(3).normal(size=(2, 4, 5))

    def _draw(self, count, rng):
        context = rng.standard_normal((count, 4))
        return context, np.sin(context @ self.weights[0]), softmax(0.3 * context @ self.weights[1], 1)

    def policy(self, observations):
        return np.eye(5)[(observations @ self.weights[0]).argmax(1)]

    def truth(self):
        context, means, _ = self._draw(10**6, np.random.default_rng(0))
        return (means * self.policy(context)).sum(1).mean()

    def effective_size(self):
        context, _, behaviour = self._draw(10**5, np.random.default_rng(0))
        return self.episodes / (self.policy(context) / behaviour).sum(1).mean()

    def log(self, rng):
        context, means, behaviour = self._draw(self.episodes, rng)
        taken = np.arange(self.episodes), choose(behaviour, rng)
        step = taken[1], behaviour[taken], rng.normal(means[taken], 0.5), context, np.ones(self.episodes, bool)
        return played(lambda _: step, context, 1)


@dataclass
class Linear:
    """The linear-quadratic task, logged with a = gain · s + N(0, 0.5²). A target with no `std` is deterministic."""

    shift: float
    std: float
    episodes: int
    horizon: int
    system: LinearQuadratic = field(default_factory=LinearQuadratic)
    gamma, logged_gain, logged_std = 1.0, np.array([[-0.2, -0.3]]), 0.5

    @property
    def stochastic(self):
        return self.std > 0

    @property
    def gain(self):
        return self.logged_gain - self.shift

    @cached_property
    def policy(self):
        """A TD3 policy whose bounds are so wide that its tanh is a straight line."""
        bound = 1000.0
        env = gym.Wrapper(gym.make("MountainCarContinuous-v0"))
        env.action_space = gym.spaces.Box(-bound, bound, (1,), np.float64)
        noise = (self.std or 1) / bound
        with dropac.TD3(env, exploration_noise=noise, normalise_observations=False, seed=0) as agent:
            layer = agent.policy.actor[-1]._replace(weight=self.gain.T / bound, bias=np.zeros(1))
            return replace(agent.policy, actor=(layer,))

    def truth(self):
        return self.system.expected_return(self.gain, self.std, self.gamma, self.horizon)

    def effective_size(self):
        """The mean squared weight under the behaviour is the mean weight under the target."""
        if not self.stochastic:
            return 0.0
        log = self._log(self.gain, self.std, 4000, np.random.default_rng(0))
        logged = norm.logpdf(log.actions, log.observations @ self.logged_gain.T, self.logged_std)[:, 0]
        return self.episodes / np.exp(np.add.reduceat(log.log_propensities - logged, log.starts[:-1])).mean()

    def log(self, rng):
        return self._log(self.logged_gain, self.logged_std, self.episodes, rng)

    def _log(self, gain, std, episodes, rng):
        def step(state):
            action = rng.normal(state @ gain.T, std)
            following = rng.normal(self.system.mean_next(state, action), self.system.process_std)
            reward = rng.normal(self.system.reward(state, action), 0.1)
            return action, norm.pdf(action, state @ gain.T, std)[:, 0], reward, following, np.zeros(len(state), bool)

        return played(step, rng.normal(0, self.system.start_std, (episodes, 2)), self.horizon)


@dataclass
class Digits:
    """Handwritten digits as a bandit that pays 1 for the right label (Dudík, Langford & Li 2011).

    The logging policy is a weak logistic regression and the target a random forest, each mixed with uniform choices.
    A log draws its images, with replacement, from those that neither was fitted on.
    """

    logger_share: float
    target_share: float
    logger_examples: int
    horizon, gamma, stochastic, episodes = 1, 1.0, False, 1258

    def __post_init__(self):
        from sklearn.datasets import load_digits
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.linear_model import LogisticRegression

        pixels, labels = load_digits(return_X_y=True)
        scored, fitted = np.split(np.random.default_rng(0).permutation(len(labels)), [self.episodes])
        few = fitted[: self.logger_examples]
        logger = LogisticRegression(max_iter=300).fit(pixels[few] / 16, labels[few])
        self.forest = RandomForestClassifier(30, random_state=0).fit(pixels[fitted], labels[fitted])
        self.pixels, self.labels = pixels[scored], labels[scored]
        self.behaviour = self._mixed(logger.predict(self.pixels / 16), self.logger_share)

    def _mixed(self, labels, share):
        return share * np.eye(10)[labels] + (1 - share) / 10

    def policy(self, observations):
        return self._mixed(self.forest.predict(observations), self.target_share)

    def truth(self):
        return self.policy(self.pixels)[np.arange(self.episodes), self.labels].mean()

    def effective_size(self):
        return self.episodes / (self.policy(self.pixels) ** 2 / self.behaviour).sum(1).mean()

    def log(self, rng):
        images = rng.integers(self.episodes, size=self.episodes)
        actions = choose(self.behaviour[images], rng)
        columns = {"obs": self.pixels[images], "action": actions, "action_prob": self.behaviour[images, actions]}
        return dropac.read_log(columns | {"reward": 1.0 * (actions == self.labels[images])}, one_step=True)


@dataclass
class Peaked:
    """One decision, logged uniformly in [-1, 1]. The reward is a bell of height 1 that moves with the observation.

    The target is deterministic, and acts `offset` away from the peak in each dimension.
    """

    dimensions: int
    peak_width: float
    episodes: int
    offset: float = 0.0
    horizon, gamma, stochastic = 1, 1.0, False

    def _peak(self, observations):
        return np.tile(0.3 * np.tanh(observations[:, :1]), self.dimensions)

    def _height(self, squared_distance):
        return np.exp(-squared_distance / (2 * self.peak_width**2))

    def policy(self, observations):
        return self._peak(observations) + self.offset

    def truth(self):
        return self._height(self.dimensions * self.offset**2)

    def effective_size(self):
        """The episodes whose action is within a quarter of a standard deviation of the target's, in every dimension."""
        return self.episodes * (0.25 / np.sqrt(3)) ** self.dimensions

    def log(self, rng):
        observations = rng.standard_normal((self.episodes, 2))
        actions = rng.uniform(-1, 1, (self.episodes, self.dimensions))
        rewards = rng.normal(self._height(np.square(actions - self._peak(observations)).sum(1)), 0.3)
        columns = {"obs": observations, "action": actions, "reward": rewards}
        return dropac.read_log(columns | {"action_prob": np.full(self.episodes, 0.5**self.dimensions)}, one_step=True)
