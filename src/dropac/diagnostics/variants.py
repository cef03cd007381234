"""The run's policy and critic under each critic target, with the models that the target needs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dropac.config import Config
from dropac.diagnostics.fitting import Refitter, replay_of, stored_rows, value_model_like_critic
from dropac.errors import InputError, did_you_mean
from dropac.learner.denoising import HISTORY, adapted_eta
from dropac.learner.learner import Learner
from dropac.learner.models import predicted_reward
from dropac.learner.state import LearnerState, RunningStats
from dropac.learner.targets import TARGETS
from dropac.runs.checkpoint import Snapshot

RAW_TRACE = "dr-raw"
"""`dr` at η = 1, so that the trace never gets the reward model's credit."""
_NAMES = ("td", "reward-model", RAW_TRACE, "dr", "peng", "dr-separate", "eq3.1", "eq3.2")


class Models(NamedTuple):
    """The run's state with a target's models in it."""

    state: LearnerState
    scales: RunningStats
    scored: np.ndarray
    """[2, rows]: consecutive rewards that the reward model had not trained on, and its residuals."""
    fitted_here: bool


class Variant(NamedTuple):
    learner: Learner
    refit: Refitter
    models: Models

    def predicted_reward(self, rows: np.ndarray) -> np.ndarray:
        return _predicted(self.learner, self.models.state, self.models.scales, rows)


def target_names(config: Config, wanted: Sequence[str] | None) -> list[str]:
    known = [name for name in _NAMES if config.algo != "energy" or not name.startswith("eq")]
    known += ["custom"] * (config.target == "custom")
    for name in set(wanted or ()) - set(known):
        raise InputError(f"This run has no target {name!r}.{did_you_mean(name, known)} Targets: {', '.join(known)}.")
    return [name for name in known if not wanted or name in wanted]


class Variants:
    """Builds each variant when first asked. Those that need the same models share them."""

    def __init__(self, loop: Snapshot, model_updates: int) -> None:
        self.loop, self.model_updates = loop, model_updates
        self._variants: dict[str, Variant] = {}
        self._models: dict[tuple[str, str], Models] = {}

    def __getitem__(self, name: str) -> Variant:
        if name == RAW_TRACE:
            learner, refit, models = self["dr"]
            return Variant(learner, refit, models._replace(scales=models.scales._replace(eta=np.float32(1))))
        if name not in self._variants:
            run = self.loop.learner
            learner = Learner.of(_config_under(run.config, name), run.layout, TARGETS.get(name, run.target))
            refit, needs = Refitter(learner), (learner.target.models, learner.config.reward_inputs)
            if needs not in self._models:
                self._models[needs] = self._models_for(learner, refit, self.loop.state)
            self._variants[name] = Variant(learner, refit, self._models[needs])
        return self._variants[name]

    def with_reward_model(self) -> Variant:
        """The run's own target if it has a reward model, and else the default one."""
        return self["dr" if self.loop.learner.target.models == "none" else self.loop.config.target]

    def scored_on_unseen_rows(self, variant: Variant) -> Variant:
        """A log's reward model has trained on every stored row, so a twin that has not stands in for its error."""
        if not self.loop.offline or variant.models.fitted_here:
            return variant
        twin = self._models_for(variant.learner, variant.refit, variant.models.state._replace(reward_model=None))
        return variant._replace(models=variant.models._replace(scored=twin.scored))

    def _models_for(self, learner: Learner, refit: Refitter, own: LearnerState) -> Models:
        loop, blank = self.loop, learner.initial_state()
        reward_model = own.reward_model if learner.config.reward_inputs == loop.config.reward_inputs else None
        state = own._replace(
            reward_model=blank.reward_model and reward_model, value_model=blank.value_model and own.value_model
        )
        lacking = [name for name in state._fields if getattr(blank, name) and not getattr(state, name)]
        if not lacking:
            return Models(state, loop.stats, loop.statistics.scored, False)
        value_model = state.value_model
        if blank.value_model and not value_model:
            value_model = value_model_like_critic(loop, blank.value_model.params, self.model_updates)
        start = state._replace(reward_model=state.reward_model or blank.reward_model, value_model=value_model)
        rows = stored_rows(loop.replay)
        split = len(rows) - min(HISTORY, max(len(rows) // 5, 2))
        fitted = refit(start, loop.stats, replay_of(learner.layout, rows[:split]), self.model_updates)
        state = state._replace(**{name: getattr(fitted, name) for name in lacking})
        if "reward_model" not in lacking:
            return Models(state, loop.stats, loop.statistics.scored, True)
        return self._scored_on(rows[split:], learner, state)

    def _scored_on(self, held_out: np.ndarray, learner: Learner, state: LearnerState) -> Models:
        loop, rewards = self.loop, learner.layout.unpack(held_out).reward
        residuals = rewards - _predicted(learner, state, loop.stats, held_out)
        eta = loop.config.eta
        if eta is None:
            eta = adapted_eta(rewards, residuals, float(loop.statistics.rewards.variance))
        return Models(state, loop.stats._replace(eta=np.float32(eta)), np.array([rewards, residuals], float), True)


def _predicted(learner: Learner, state: LearnerState, scales: RunningStats, rows: np.ndarray) -> np.ndarray:
    assert state.reward_model is not None
    return predicted_reward(state.reward_model.target_params, learner.batch(rows, scales), scales, learner.config)


def _config_under(config: Config, target: str) -> Config:
    """The run's settings, but for those that the two targets imply differently."""
    base = {"algo": config.algo, "preset": config.preset}
    own, other = (vars(Config.from_options(base | {"target": name})) for name in (config.target, target))
    changes = {name: value for name, value in other.items() if value != own[name]}
    window = changes.get("window", config.window)
    # A schedule may have decayed to 0 by the checkpoint, and then nothing would be refitted.
    changes |= {"batch_size": math.ceil(config.batch_size / window) * window, "schedule": None, "device": "cpu"}
    # The order of the rows that a refit is given means nothing.
    changes["recency"] = 1.0
    return replace(config, **changes)
