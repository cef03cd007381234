"""Learns a policy from a one-step log. It stops by itself, and cross-fits so that every row can score the result."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from dropac.config import Config
from dropac.data.logs.fingerprints import remember
from dropac.data.logs.log import Log
from dropac.data.logs.rows import rewards_to_learn_from, spaces_of
from dropac.inference.actions import Actions
from dropac.inference.policy import CrossFit, Policy, distribution_of
from dropac.inference.spaces import Spaces
from dropac.inference.trees import Ensemble, RewardModel, TreeActor
from dropac.maths.distributions import SquashedGaussian
from dropac.maths.streams import Purpose, stream
from dropac.one_step.boosting import Term, TermFitter
from dropac.one_step.features import Features
from dropac.one_step.menu import Menu
from dropac.one_step.trust import Evidence, trust_and_offsets
from dropac.ope.behaviour import dependence_fault, stated_fault
from dropac.ope.episodes import chunks
from dropac.ope.values import Table

_FOLDS = ((3e6, 5, 4), (2e7, 3, 2), (np.inf, 2, 2))
"""Up to this many rows × features: the folds that score the policy, and those inside each fit that tune it."""
_MOST_SCORES = 3_000_000
"""Rows × actions. More would hardly change the trust, or the fitted logging policy."""
_SUPPORTING_ROWS = 200
"""An action is unsupported where it was clearly less likely than all but this many of the logged actions."""
_ALWAYS_SUPPORTED = 0.05
"""A chance that is always enough."""
_LOG_SPREAD = -3.0
"""Of a sampled continuous action, before the tanh."""


class Learned(NamedTuple):
    policy: Policy
    value: float
    """The doubly robust estimate of its mean reward, with each row scored by a policy that never saw it."""
    logged_value: float
    trust: float


def learn_policy(log: Log, config: Config, source: Log, report: Callable[[str], object]) -> Learned:
    """Returns the policy learned from `log`, which is all or part of `source`. `report` gets each stage in words."""
    spaces = spaces_of(log, None)
    learner = _Learner(log, spaces, config)
    fold_of = learner.folds(np.arange(len(log)), learner.scoring_folds)
    report("learning from every row")
    actor = learner.fit(np.arange(len(log)), may_trust=True)
    choices = np.empty(len(log), np.int32)
    scores = np.empty(len(log))
    for fold in range(fold_of.max() + 1):
        report(f"learning without fold {fold + 1} of {fold_of.max() + 1}")
        # A single action must not get the credit for a choice among several.
        without = learner.fit(np.flatnonzero(fold_of != fold), may_trust=bool(actor.rewards.trust))
        for rows in learner.chunks(np.flatnonzero(fold_of == fold)):
            choices[rows], scores[rows] = learner.choices_and_scores(without, rows)
    if actor.levels is not None:
        choices = spaces.actions.from_unit(actor.levels.unit(learner.features, choices))
    policy = Policy(
        config=config,
        spaces=spaces,
        encoder=learner.encoder,
        actor=(),
        critics=(),
        reward_scale=learner.reward_range,
        value_offset=learner.lowest_reward,
        steps=0,
        env_id=None,
        seen=[remember(log, source)],
        trees=actor,
        cross_fit=CrossFit(fold_of, choices),
        masked=log.available is not None,
    )
    value, logged = (learner.lowest_reward + learner.reward_range * each.mean() for each in (scores, learner.targets))
    return Learned(policy, float(value), float(logged), float(actor.rewards.trust))


class _Learner:
    """Fits actors on subsets of one log's rows. What it prepares for all of them depends on no reward but the range."""

    def __init__(self, log: Log, spaces: Spaces, config: Config) -> None:
        self.log = log
        self.rng = stream(config.seed, Purpose.FOLDS, 1)
        self.clusters = self.rng.permutation(log.episode_clusters.max() + 1)[log.episode_clusters]
        rewards = rewards_to_learn_from(log)
        self.lowest_reward = float(rewards.min())
        self.reward_range = float(np.ptp(rewards)) or 1.0
        self.targets = (rewards - self.lowest_reward) / self.reward_range
        self.encoder, self.kept, self.features = Features.of(log, spaces.observations)
        _, self.scoring_folds, self.tuning_folds = next(each for each in _FOLDS if self.features.size <= each[0])
        self.fitter = TermFitter(self.features, config.seed)
        self.menu = self._menu(spaces.actions, config)
        self.open = np.broadcast_to(True if log.available is None else log.available, (len(log), self.menu.size))
        self.support, self.propensities = self._logging_policy()

    def folds(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Returns a fold for each of these rows, at its place in the log. A cluster stays together."""
        fold_of = np.zeros(len(self.log), np.int8)
        fold_of[rows] = np.unique(self.clusters[rows], return_inverse=True)[1] % count
        return fold_of

    def chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        return chunks(rows, max(len(self.kept), self.menu.size))

    def fit(self, rows: np.ndarray, may_trust: bool) -> TreeActor:
        """Returns the actor that these rows, and no others, give. Unless it may trust, it takes a single action."""
        fold_of = self.folds(rows, self.tuning_folds)
        *held_out, whole = self._reward_models(rows, fold_of)
        trust, offsets = trust_and_offsets(self._evidence(self._sample(rows), fold_of, held_out), may_trust)
        rewards = whole._replace(trust=np.array(trust, np.float32), offsets=offsets.astype(np.float32))
        return TreeActor(self.kept, rewards, self.support, self.menu.levels)

    def choices_and_scores(self, actor: TreeActor, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the actor's choice in each row, and its doubly robust score."""
        features, places = self.features[rows], np.arange(len(rows))
        choices = np.where(self.open[rows], actor.ranks(features), -np.inf).argmax(1)
        predictions = actor.rewards.raw(features)
        residuals = self.targets[rows] - predictions[places, self.menu.taken[rows]]
        return choices, predictions[places, choices] + residuals * self._weights(rows)[places, choices]

    def _menu(self, actions: Actions, config: Config) -> Menu:
        if actions.discrete:
            return Menu.of_labels(self.log.actions, actions.size)
        has_spreads = isinstance(distribution_of(config, False), SquashedGaussian)
        log_spreads = np.full(actions.size * has_spreads, _LOG_SPREAD, np.float32)
        return Menu.of_levels(actions.to_unit(self.log.actions), self.fitter, self.clusters % 2, self.rng, log_spreads)

    def _logging_policy(self) -> tuple[Ensemble, np.ndarray]:
        """Returns the model of where each action is supported, and the chance of each row's action or level."""
        log, taken = self.log, self.menu.taken
        stated = log.log_propensities if log.discrete else None
        fault = "The log has no propensities" if stated is None else dependence_fault(log, None)
        is_uniform = stated is not None and not fault and np.allclose(np.exp(stated) * self.open.sum(1), 1, atol=0.02)
        sample = self._sample(np.arange(len(log)), _MOST_SCORES // 10)
        model = Ensemble.side_by_side([self._chance_of(each, sample, is_uniform) for each in range(self.menu.size)])
        fitted = np.empty(len(log))
        for rows in self.chunks(np.arange(len(log))):
            chances = expit(model(self.features[rows])) * self.open[rows]
            fitted[rows] = chances[np.arange(len(rows)), taken[rows]] / chances.sum(1)
        least = min(0.6 * np.sort(fitted)[min(_SUPPORTING_ROWS, len(log) // 20)], _ALWAYS_SUPPORTED)
        was_taken = np.bincount(taken, minlength=self.menu.size) > 0
        support = model._replace(bias=np.where(was_taken, model.bias - logit(least), -1e9).astype(np.float32))
        fault = fault or stated_fault(log, Table.of_one_state(log), lambda: float(np.log(fitted).mean()))
        if fault and log.discrete:
            warnings.warn(f"{fault}, so those of a behaviour policy fitted to the log are used.", stacklevel=6)
        return support, fitted if fault or stated is None else np.exp(stated)

    def _chance_of(self, action: int, rows: np.ndarray, is_uniform: bool) -> Ensemble:
        """Returns the logit of the logging policy's chance of one action, where it was open."""
        rows = rows[self.open[rows, action]][: 0 if is_uniform else None]
        return self.fitter.fit(Term.of(rows, self.menu.taken[rows] == action), self.clusters % 2).models[-1]

    def _reward_models(self, rows: np.ndarray, fold_of: np.ndarray) -> list[RewardModel]:
        """Fits the terms in turn, each to what the earlier ones left. Returns a model a fold, and the whole's."""
        targets, taken = self.targets[rows], self.menu.taken[rows]
        logits = np.zeros(len(rows))
        terms = []
        for factors in self.menu.basis:
            used = np.flatnonzero(factors[taken])
            fitted = self.fitter.fit(Term(rows[used], targets[used], logits[used], factors[taken[used]]), fold_of)
            logits[used] = fitted.logits
            terms.append(fitted.models)
        offsets = np.zeros(self.menu.size)
        ensembles = map(Ensemble.side_by_side, zip(*terms, strict=True))
        return [RewardModel(each, self.menu.basis, np.ones(()), offsets) for each in ensembles]

    def _evidence(self, rows: np.ndarray, fold_of: np.ndarray, models: list[RewardModel]) -> Evidence:
        predictions = np.empty((len(rows), self.menu.size), np.float32)
        usable = self.open[rows]
        for fold, model in enumerate(models):
            for places in self.chunks(np.flatnonzero(fold_of[rows] == fold)):
                features = self.features[rows[places]]
                predictions[places] = model.raw(features)
                usable[places] &= self.support(features) >= 0
        residuals = self.targets[rows] - predictions[np.arange(len(rows)), self.menu.taken[rows]]
        # Rare actions' weights are capped, more loosely as the rows grow, which trades a little bias for variance.
        cap = self.menu.size * len(rows) ** 0.25
        return Evidence(predictions, residuals, self._weights(rows).clip(-cap, cap), usable, self.clusters[rows])

    def _weights(self, rows: np.ndarray) -> np.ndarray:
        return self.menu.smoothing[self.menu.taken[rows]] / self.propensities[rows, None]

    def _sample(self, rows: np.ndarray, scores: int = _MOST_SCORES) -> np.ndarray:
        return np.sort(self.rng.permutation(rows)[: max(scores // self.menu.size, 5000)])
