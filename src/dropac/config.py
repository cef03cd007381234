"""A run's settings: what the user gave, on top of the defaults of the algorithm, preset, target and kind of data."""

import copy
import itertools
import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dropac import settings as groups
from dropac.checks import checked
from dropac.errors import InputError, did_you_mean
from dropac.settings import SETTINGS, TYPES

Options = Mapping[str, Any]
"""Settings by name."""

_LONGEST_WARM_UP = 5000
_MANY_ACTIONS = 7
_KINDS_OF_ACTIONS = ((False, 1), (False, 2), (False, 3), (True, 1))
"""Whether they are discrete, and their number: each case that had other defaults in format versions 1 to 3."""
# The faster defaults in `dropac.settings` have been measured only for SAC, TD3 and DDPG.
_STEADY = {
    "learning_rate": 1e-3,
    "model_lr_scale": 0.3,
    "tau": 0.01,
    "recency": 1.0,
    "reward_unit": 1.0,
    "policy_tau": 1.0,
    "action_entropy": -0.5,
}
_DDPG = {"n_critics": 1, "target_policy_noise": 0.0, "policy_delay": 1, "tau": 0.01}
# A log's rows never change, so values may travel faster, and the actor needs fewer steps to follow them.
# A larger reward unit makes Q smaller, so that the critics keep up with that pace.
_QUICK_VALUES = {"tau": 0.12, "policy_delay": 4, "reward_unit": 12.0}
# No new rows will show that a quicker gait falls more often, so the critics must look far enough ahead to see it.
_LONG_HORIZON = {"gamma": 0.995}
# With no new rows to correct it, the actor wanders between good and bad. Its long average is far steadier.
_SAC_FROM_LOG = {"average_actor": False, "policy_tau": 0.002}
# By (discrete, from a log). For discrete actions, the lower of two critics is so pessimistic that the policy learns to
# stall. Rewards are not smooth across discrete actions, so the reward model's decay would blur their differences.
_BY_DATA: dict[tuple[bool, bool], dict[str, Any]] = {
    (False, False): {"behaviour_weight": 0.0},
    (False, True): {"recency": 1.0, "average_actor": True},
    (True, False): {"behaviour_weight": 0.0, "n_critics": 1, "learning_rate": 5e-4, "reward_decay": 0.0},
    (True, True): {"behaviour_weight": 0.05, "n_critics": 1, "reward_decay": 0.0},
}
_TEXTBOOK = {
    "target": "td",
    "hidden": (256, 256),
    "batch_size": 256,
    "learning_rate": 3e-4,
    "model_lr_scale": 1.0,
    "gamma": 0.99,
    "tau": 0.005,
    "learning_starts": 100,
    "normalise_critic": False,
    "normalise_observations": False,
    "average_actor": False,
    "scale_rewards": False,
    "reward_unit": 1.0,
    "policy_tau": 1.0,
    "action_entropy": -1.0,
    "initial_alpha": 1.0,
    "effort_penalty": False,
    "exploration_noise": 0.1,
    "saturation_penalty": 0.0,
    "recency": 1.0,
    "reward_decay": 0.0,
    "reward_search": False,
    "hindsight": False,
}
# The paper's architecture: R̂(s, a), and three time scales with the models fastest and the actor slowest.
_PAPER = {"reward_inputs": "state-action", "model_lr_scale": 2.0, "actor_lr_scale": 0.5}
# A one-step target gains nothing from consecutive rows, so it gets independent ones.
_BY_TARGET: dict[str, dict[str, Any]] = {
    "dr-separate": _PAPER,
    "peng": {"trace_lambda": 0.7},
    "reward-model": {"window": 1},
    "td": {"window": 1},
    "eq3.1": _PAPER | {"window": 1},
    "eq3.2": _PAPER | {"window": 1},
}
_ADDED_LATER = {
    "reward_decay": 0.0,
    "reward_pruning": False,
    "recency": 1.0,
    "reward_unit": 1.0,
    "policy_tau": 1.0,
    "action_entropy": -0.5,
    "effort_penalty": False,
    "reward_search": False,
    "hindsight": False,
}
"""Settings that older files lack, with the values that their runs used."""
_ACCEPTED_ANYWHERE = _ADDED_LATER | {"model_lr_scale": 0.3, "eta": 1.0, "behaviour_weight": 0.0, "average_actor": False}
"""Values that turn a feature off, or that repeat an earlier release's runs with one command for every algorithm."""


@dataclass(frozen=True, kw_only=True)
class Config(
    groups.Running,
    groups.Offline,
    groups.Energy,
    groups.Exploration,
    groups.RewardModel,
    groups.Trace,
    groups.Network,
    groups.Training,
    groups.Plant,
    groups.Environment,
    groups.Main,
):
    """The value of every setting, as an attribute. `given` holds those that the user chose."""

    given: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, kind in TYPES.items():
            object.__setattr__(self, name, checked(name, getattr(self, name), kind))
        # Read again, so that `given` stays true in a copy made by `dataclasses.replace`.
        object.__setattr__(self, "given", {name: getattr(self, name) for name in SETTINGS if name in self.given})
        self._require_consistent()

    @classmethod
    def from_options(
        cls, options: Options, discrete: bool | None = None, from_log: bool = False, actions: int = 1
    ) -> "Config":
        """Returns the config of a new run.

        Args:
            options: The settings that the user gave; or a whole earlier config, as `reloaded_with` returns it.
            discrete: Whether the actions are discrete. Once that is known, a setting that does not apply is refused.
                With None, only names and values are checked.
            from_log: Whether the run learns from a log.
            actions: The number of continuous action dimensions.
        """
        if options.keys() == {*SETTINGS, "given"}:
            return cls(**options)
        given = _checked_options(options)
        config = cls(**_resolved(given, bool(discrete), from_log, actions), given=given)
        if discrete is not None:
            config.require_applicable(given, discrete, from_log)
            config._require_memory()
        return config

    @classmethod
    def unused_options(cls, options: Options, discrete: bool, from_log: bool = False) -> list[str]:
        """Returns the names of those `options` that would have no effect on a run."""
        config = cls(**_resolved(_checked_options(options), discrete, from_log))
        return [name for name in config.not_applicable(discrete, from_log) if name in options]

    @classmethod
    def from_stored(cls, stored: Options) -> "Config":
        """Returns the config that `to_tree` wrote, in any format version."""
        values = _decoded(dict(stored))
        textbook = {"action_entropy": -1.0} if values.get("preset") == "textbook" else {}
        config = cls(**_ADDED_LATER | textbook | values)
        return config if "given" in values else replace(config, given=config._probably_given(values))

    def to_tree(self) -> dict[str, Any]:
        """Returns the settings and `given` as data that strict JSON can hold."""
        return _encoded(self.values() | {"given": self.given})

    def values(self) -> dict[str, Any]:
        """Returns the value of every setting, by name."""
        return {name: getattr(self, name) for name in SETTINGS}

    def not_applicable(self, discrete: bool, from_log: bool = False) -> dict[str, str]:
        """Returns the settings that have no effect on this run, each with the words for where it would have one."""
        run = self.values() | {"discrete": discrete, "from_log": from_log}
        unmet = {name: [scope.words for scope in each.only if not scope.holds(run)] for name, each in SETTINGS.items()}
        return {name: words[0] for name, words in unmet.items() if words}

    def require_applicable(self, options: Options, discrete: bool, from_log: bool = False) -> None:
        """Refuses any of `options` that has no effect on this run."""
        for name, where in self.not_applicable(discrete, from_log).items():
            if options.get(name) not in (None, _ACCEPTED_ANYWHERE.get(name)):
                raise InputError(
                    f"{name} has no effect on this run ({self.algo} with {self.target}): "
                    f"it applies only {where}. Leave it out."
                )

    def differences(self, other: "Config") -> list[str]:
        """Returns the settings that make `other` another run: those that differ, and that resuming cannot change."""
        # Through JSON, which is how a run's folder holds them, a tuple in `env_kwargs` becomes a list.
        ours, theirs = (json.loads(json.dumps(config.to_tree())) for config in (self, other))
        if None in (self.hindsight, other.hindsight):
            # The environment decides, once the run has opened it.
            theirs["hindsight"] = ours["hindsight"]
        return [name for name, each in SETTINGS.items() if ours[name] != theirs[name] and each.change_on != "resume"]

    def resumed_with(self, changes: Options) -> "Config":
        """Returns the config with which a run goes on. Refuses changes that would make it another run."""
        changes = _checked_options(changes)
        allowed = {name: value for name, value in changes.items() if SETTINGS[name].change_on == "resume"}
        for name in self.differences(replace(self, **changes)):
            raise InputError(f"A resumed run keeps its {name}. To change it, load the policy into a new run.")
        return replace(self, **allowed, given=self.given | allowed)

    def reloaded_with(self, changes: Options, discrete: bool = False, from_log: bool = False) -> dict[str, Any]:
        """Returns the options of a new run that starts from a policy with this config.

        A new target or preset brings its defaults, except where the user chose a value, then or now.
        """
        changes = _checked_options(changes)
        kept = {name: value for name, value in self.given.items() if SETTINGS[name].inherited}
        given = kept | changes
        before, after = (_resolved({"algo": self.algo} | each, discrete) for each in (self.given, given))
        # The saved reward model keeps its inputs, whatever the new target's default is.
        moved = [name for name in SETTINGS if after[name] != before[name] and name != "reward_inputs"]
        reset = [name for name, setting in SETTINGS.items() if not setting.inherited]
        if from_log:
            # A log needs its steadier defaults and its constraint, except those that give the saved Q its meaning.
            online, after = after, _resolved({"algo": self.algo} | given, discrete, from_log)
            free = [name for name, each in SETTINGS.items() if each.change_on != "never"]
            moved += [name for name in free if after[name] != online[name] and name not in ("gamma", "reward_unit")]
        config = replace(self, **{name: after[name] for name in (*moved, *reset)} | changes, given=given)
        config.require_applicable(changes, discrete, from_log)
        self._require_same_networks(config, changes)
        return config.values() | {"given": config.given}

    def traced_values(self) -> dict[str, float | None]:
        """Returns the settings that the update can take as arrays, with a value for each member of a population."""
        return {name: getattr(self, name) for name, setting in SETTINGS.items() if setting.update == "traced"}

    def with_traced(self, arrays: Options) -> "Config":
        """Returns a copy that holds arrays in place of some of `traced_values`. Arrays cannot be checked."""
        config = copy.copy(self)
        vars(config).update(arrays)
        return config

    def program_key(self) -> Hashable:
        """Returns a key that is equal for configs which can share one compiled update."""
        static = [getattr(self, name) for name, setting in SETTINGS.items() if setting.update == "static"]
        return *static, *(value is None for value in self.traced_values().values())

    def _require_consistent(self) -> None:
        try:
            json.dumps(self.env_kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"env_kwargs cannot be saved ({error}). Give a function that makes the environment."
            ) from error
        if self.algo == "energy" and self.target.startswith("eq"):
            raise InputError(f"The paper prints {self.target} for SAC, TD3 and DDPG only. Choose another target.")
        if self.hindsight and self.late_rewards:
            raise InputError("hindsight needs each step's own reward, which late_rewards lacks. Give one of them.")
        if self.batch_size % self.window:
            raise InputError(
                f"batch_size ({self.batch_size}) must be a multiple of window ({self.window}): "
                f"try {whole_windows(self.batch_size, self.window)}."
            )

    def _require_memory(self) -> None:
        """Refuses sizes that are each within their limit, but that together cannot fit."""
        # Imported here, because loading a policy must not need psutil.
        from dropac.resources import available_memory

        # A lower bound: each weight has a gradient and two moments, and each activation has a gradient.
        weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(self.hidden))
        needed = 4 * (1 + self.n_critics) * (4 * weights + 2 * self.batch_size * sum(self.hidden))
        if needed > (available := available_memory()):
            raise InputError(
                f"hidden {list(self.hidden)} with batch_size {self.batch_size:,} and n_critics {self.n_critics} needs "
                f"over {needed / 1e9:,.1f} GB of memory, but only {available / 1e9:,.1f} GB is free. Reduce them."
            )

    def _require_same_networks(self, new: "Config", changes: Options) -> None:
        for name, setting in SETTINGS.items():
            if setting.change_on == "never" and getattr(new, name) != getattr(self, name):
                cause = name if name in changes else "preset"
                raise InputError(
                    f"{cause}={getattr(new, cause)!r} would change the saved networks, which have "
                    f"{name}={getattr(self, name)!r}. Leave it out, or train a new agent."
                )

    def _probably_given(self, stored: Options) -> dict[str, Any]:
        """For a file that predates `given`: returns the fewest settings that explain its values."""
        explanations = []
        for from_log in (False, True):
            for discrete, actions in _KINDS_OF_ACTIONS if self.algo == "energy" else _KINDS_OF_ACTIONS[:-1]:
                given = {"algo": self.algo}
                # Each of the first three changes the defaults of those after it.
                for names in (["preset"], ["target"], ["window"], stored):
                    implied = _resolved(given, discrete, from_log, actions)
                    given |= {name: getattr(self, name) for name in names if getattr(self, name) != implied[name]}
                explanations.append(given)
        return min(explanations, key=len)


def whole_windows(batch_size: int, window: int) -> int:
    """Returns `batch_size` rounded up to a multiple of `window`."""
    return math.ceil(batch_size / window) * window


def _checked_options(options: Options) -> dict[str, Any]:
    """Returns the user's options as their types. Refuses unknown names, bad values and absurd sizes."""
    given = {}
    for name, value in options.items():
        if name not in SETTINGS:
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, SETTINGS)}")
        given[name] = value = checked(name, value, TYPES[name])
        limit = SETTINGS[name].limit
        if limit and (size := max(value) if isinstance(value, tuple) else value) > limit:
            raise InputError(f"{name} of {size:,} would not fit in memory. Give at most {limit:,}.")
    return given


def _resolved(given: Options, discrete: bool, from_log: bool = False, actions: int = 1) -> dict[str, Any]:
    """Returns every setting's value. Each layer of defaults overrides those before it, and `given` overrides all."""
    values = groups.defaults()
    algo = values["algo"] = given.get("algo", "energy" if discrete else "sac")
    if algo == "energy":
        values |= _STEADY
    elif from_log:
        values |= _QUICK_VALUES | _LONG_HORIZON
    else:
        # With more joints, an actor needs more random steps before it commits to a way of moving.
        values["learning_starts"] = min(values["learning_starts"] * actions, _LONGEST_WARM_UP)
        # The critics' errors add up over the dimensions, and an actor that follows them thrashes.
        values["effort_penalty"] = algo == "sac" and actions >= _MANY_ACTIONS
    if algo == "ddpg":
        values |= _DDPG
    values |= _BY_DATA[discrete, from_log]
    if algo == "sac" and from_log:
        values |= _SAC_FROM_LOG
    if given.get("preset") == "textbook":
        values |= _TEXTBOOK | {"policy_delay": 2 if algo == "td3" else 1}
        values |= {"behaviour_weight": 0.4} if from_log and not discrete else {}
    values |= _BY_TARGET.get(given.get("target", values["target"]), {})
    if given.get("late_rewards"):
        # A row's reward is only its span's mean, so the reward model knows better.
        values["eta"] = 0.0
    values["batch_size"] = whole_windows(values["batch_size"], given.get("window", values["window"]))
    return values | {name: value for name, value in given.items() if (name, value) != ("behaviour_weight", None)}


def _encoded(value: Any) -> Any:
    """Returns `value` with each infinity or NaN, which JSON lacks, as a table such as {"$float": "inf"}."""
    if isinstance(value, dict):
        return {name: _encoded(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_encoded, value)] if isinstance(value, list) else tuple(map(_encoded, value))
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return float(value["$float"]) if "$float" in value else {name: _decoded(item) for name, item in value.items()}
    return type(value)(map(_decoded, value)) if isinstance(value, list | tuple) else value
