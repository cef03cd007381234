"""An agent's keywords: their types, the translation of Stable-Baselines3's, and the run that they describe."""

import inspect
import os
import random
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from dropac.checks import Count, NonNegative, Positive, Whole, checked
from dropac.config import Config, Options, whole_windows
from dropac.envs.source import EnvSource, is_instance, stored_id
from dropac.errors import InputError
from dropac.inference.policy import Policy
from dropac.learner.targets import CriticTarget
from dropac.runs.run import Run
from dropac.runs.starting import UserObjects, options_after, require_networks
from dropac.settings import Algo, Device, Settings, TargetName
from dropac.training.loop import Loop

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

FilePath = str | os.PathLike[str]
ProgressSchedule = Callable[[float], float]
"""Stable-Baselines3's kind of schedule: its argument falls from 1 to 0 during `learn`."""
_Values = dict[str, Any]


class Keywords(Settings, total=False):
    """The keywords of an agent:

    seed: Seeds every random stream. Without one, a seed is drawn, and `agent.config.seed` tells it.
    out: A folder for the run's metrics, checkpoints and policies. Without one, nothing is written.
    eval_env: Where to evaluate. Without it, an id or a function is made a second time. An instance never is.
    warmup_policy: A controller to start from: a function from an observation to an action, or an object with `predict`.
    target: Besides a name, a `dropac.targets.CriticTarget` of your own.
    learning_rate: Besides a number, an Optax schedule, which counts updates, or a function of the share of
        `learn` that is left, as in Stable-Baselines3.
    verbose: 1 or more shows progress, on standard error.
    tensorboard_log: A folder in which each run gets a numbered folder of TensorBoard events.
    train_freq, gradient_steps: Stable-Baselines3's way to give `updates_per_step`.
    n_steps: The same for `window`.
    action_noise: A `NormalActionNoise`, for `exploration_noise`.
    ent_coef: "auto", or for example "auto_0.1" for `initial_alpha`.
    target_update_interval: Divides `tau`.
    policy_kwargs: `net_arch` for `hidden`, and `n_critics`.
    replay_buffer_class, replay_buffer_kwargs: `HerReplayBuffer`, for `hindsight`.
    stats_window_size: The number of recent episodes that a summary averages.

    Every setting below is a keyword too.
    """

    seed: int | None
    target: TargetName | CriticTarget
    learning_rate: float | optax.Schedule | ProgressSchedule
    target_entropy: float | Literal["auto"] | None
    device: Device
    out: FilePath | None
    eval_env: EnvSource | None
    warmup_policy: Any
    verbose: int
    tensorboard_log: FilePath | None
    # Stable-Baselines3's names, which are translated.
    train_freq: int | tuple[int, Literal["step", "episode"]]
    gradient_steps: int
    n_steps: int
    action_noise: object
    ent_coef: str
    target_update_interval: int
    policy_kwargs: Mapping[str, Any] | None
    replay_buffer_class: type | None
    replay_buffer_kwargs: Mapping[str, Any] | None
    stats_window_size: int


class Rollout(NamedTuple):
    """Stable-Baselines3's `train_freq`: what happens between a callback's two rollout hooks."""

    length: int = 1
    unit: Literal["step", "episode"] = "step"


@dataclass
class Arguments:
    """An agent's keywords, checked and sorted by where they go."""

    settings: _Values
    objects: UserObjects
    out: Path | None
    verbose: int
    tensorboard_log: Path | None
    stats_window_size: int
    rollout: Rollout
    progress_schedule: ProgressSchedule | None

    @cached_property
    def drawn_seed(self) -> int:
        """The seed of an agent that was given none."""
        return draw_seed()

    def config_for(self, log: "Log") -> Config:
        """Returns the config of a new run on `log`."""
        config = Config.from_options(self.settings, log.discrete, from_log=True)
        return config if "seed" in self.settings else replace(config, seed=self.drawn_seed)

    def options(self, saved: Policy | None, from_log: bool = False) -> Options:
        """Returns the settings of a new run: the user's, on top of those of the policy `saved`."""
        return self.settings if saved is None else options_after(saved, self.settings, self.objects.env, from_log)

    def new_run(self, saved: Policy | None, log: "Log | None") -> Run:
        """Starts a run on `log`, or else in the environment, from the policy `saved` if there is one."""
        for name in ("tensorboard", "checkpoint_every"):
            if self.settings.get(name) and self.out is None:
                raise InputError(f"{name} is about the run's folder, and there is none. Give out=.")
        objects = self.objects
        if saved is not None:
            require_networks(saved)
        if objects.env is None and saved is not None and log is None:
            objects = objects._replace(env=stored_id(saved.env_id))
        options = dict(self.options(saved, from_log=log is not None))
        seeded = "seed" in options.get("given", options)
        if not seeded:
            options["seed"] = self.drawn_seed
        run = Run.online(options, objects, saved) if log is None else Run.from_log(options, objects, log, saved)
        if not seeded:
            # It is not the user's choice, so a run that starts from this one's policy draws its own.
            run.config.given.pop("seed", None)
        return run

    def refuse_warmup_policy(self, agent: str) -> None:
        """Refuses a `warmup_policy` for an agent that has no warm-up, which the words `agent` describe."""
        if self.objects.warmup_policy is not None:
            raise InputError(f"warmup_policy has no effect, because {agent} acts with its own policy. Leave it out.")


_ONE_BUFFER = "dropac has one kind of buffer, whose size is buffer_size."
_NO_SDE = "dropac has no state-dependent exploration. To explore more, raise target_entropy."
_NO_EPSILON = "EnergyAC explores by sampling from its policy. To explore more, raise target_entropy."
_NO_EQUIVALENT: dict[str, tuple[tuple[object, ...], str]] = {
    "replay_buffer_class": ((None,), _ONE_BUFFER),
    "replay_buffer_kwargs": ((None, {}), _ONE_BUFFER),
    "optimize_memory_usage": ((False,), _ONE_BUFFER),
    "use_sde": ((False,), _NO_SDE),
    "sde_sample_freq": ((-1,), _NO_SDE),
    "use_sde_at_warmup": ((False,), "Use warmup_policy."),
    "exploration_fraction": ((), _NO_EPSILON),
    "exploration_initial_eps": ((), _NO_EPSILON),
    "exploration_final_eps": ((), _NO_EPSILON),
    "print_system_info": ((False,), "Leave it out."),
    "force_reset": ((True,), "A loaded agent always starts a new episode."),
    "max_grad_norm": ((), "dropac scales rewards, and does not clip gradients. Leave it out."),
}
"""For each keyword: the values that ask for what dropac does anyway, and the remedy for any other."""
_ACCEPTED_POLICY_KWARGS = {
    "activation_fn": "ReLU",
    "optimizer_class": "Adam",
    "features_extractor_class": "FlattenExtractor",
    "share_features_extractor": False,
    "use_sde": False,
}
"""Entries of `policy_kwargs` at the value, or the name of the class, that matches what dropac does."""
_POLICY_NAMES = ("MlpPolicy", "MultiInputPolicy", "SACPolicy", "TD3Policy", "DQNPolicy")
_HINDSIGHT_KWARGS = {"n_sampled_goal": "4", "goal_selection_strategy": "future"}
"""The arguments of `HerReplayBuffer` that say how it relabels, with the values that match what dropac does."""
_NEEDLESS_HINDSIGHT_KWARGS = {"copy_info_dict", "handle_timeout_termination", "online_sampling", "max_episode_length"}
_SCHEDULE_POINTS = 1001


def draw_seed() -> int:
    """Returns a seed for an agent that was given none."""
    # Stable-Baselines3's `set_random_seed` seeds this generator, and a forked process gets a new one.
    return random.randrange(2**31)


def split_policy_and_env(arguments: Sequence[object]) -> tuple[bool, EnvSource]:
    """Returns whether a policy is named, as in `SAC("MlpPolicy", env)` but not in `SAC(env)`, and the environment."""
    given = [argument for argument in arguments if argument is not None]
    names = [getattr(argument, "__name__", argument) for argument in given]
    policies = [name for name in names if isinstance(name, str) and name.endswith("Policy")]
    if policies and policies[0] not in _POLICY_NAMES:
        raise InputError(f"{policies[0]} is not supported: dropac has MlpPolicy and MultiInputPolicy, and no images.")
    envs = [argument for argument, name in zip(given, names, strict=True) if name not in policies]
    if len(envs) != 1:
        raise InputError("Give one environment (an id, an instance or a function), and settings as keywords.")
    return bool(policies), envs[0]


def sort_keywords(keywords: Mapping[str, Any], algo: Algo, env: EnvSource | None) -> Arguments:
    """Returns the keywords of an agent for `algo` in `env`, with Stable-Baselines3's turned into settings."""
    values = _without_defaults(_with_hindsight(keywords))
    if values.setdefault("algo", algo) != algo:
        raise InputError("The agent's class chooses the algorithm. Leave algo= out.")
    rollout = _translate_update_ratio(values, env)
    _translate_target_interval(values, rollout)
    for translate in (_translate_n_steps, _translate_action_noise, _translate_ent_coef, _translate_policy_kwargs):
        translate(values)
    schedule, progress_schedule = _take_schedules(values)
    verbose = values.pop("verbose", 0)
    return Arguments(
        objects=_take_objects(values, env, schedule),
        out=_take_folder(values, "out"),
        verbose=int(verbose) if isinstance(verbose, bool) else checked("verbose", verbose, Whole),
        tensorboard_log=_take_folder(values, "tensorboard_log"),
        stats_window_size=checked("stats_window_size", values.pop("stats_window_size", 100), Count),
        rollout=rollout,
        progress_schedule=progress_schedule,
        settings=values,
    )


def update_schedule(schedule: ProgressSchedule, loop: Loop, goal: int, step_offset: int) -> optax.Schedule:
    """Returns `schedule` as a function of the update count, for training from now to the step `goal`.

    Progress is measured in steps plus `step_offset`. The user's function is plain Python, so it is read into a table.
    """
    steps = np.linspace(loop.state.steps, goal, _SCHEDULE_POINTS)
    progress_left = 1 - (steps + step_offset) / max(goal + step_offset, 1)
    rates = np.array([checked("learning_rate", float(schedule(left)), NonNegative) for left in progress_left])
    started = loop.state.blocks * loop.block_updates
    updates = loop.updates() + np.array([max(loop.state.pace.updates_at(step) - started, 0) for step in steps.tolist()])
    return lambda count: jnp.interp(count, updates, rates)


def _with_hindsight(keywords: Mapping[str, Any]) -> _Values:
    """Returns the keywords with `hindsight` in place of Stable-Baselines3's `HerReplayBuffer`."""
    values = dict(keywords)
    if getattr(values.get("replay_buffer_class"), "__name__", None) != "HerReplayBuffer":
        return values
    del values["replay_buffer_class"]
    _set(values, "hindsight", True, "HerReplayBuffer")
    given = values.pop("replay_buffer_kwargs", None) or {}
    for name in sorted(given.keys() - _NEEDLESS_HINDSIGHT_KWARGS):
        if name not in _HINDSIGHT_KWARGS:
            raise InputError(f"replay_buffer_kwargs[{name!r}] has no equivalent. Leave it out.")
        # The strategy may be a member of an enumeration.
        if str(getattr(given[name], "name", given[name])).lower() != _HINDSIGHT_KWARGS[name]:
            warnings.warn(
                f"dropac relabels goals as with {name}={_HINDSIGHT_KWARGS[name]}, not {given[name]}.", stacklevel=5
            )
    return values


def _without_defaults(keywords: Mapping[str, Any]) -> _Values:
    """Drops what only spells out a default. Refuses Stable-Baselines3's keywords that have no equivalent."""
    values = dict(keywords)
    for name, (accepted, remedy) in _NO_EQUIVALENT.items():
        if name in values and values.pop(name) not in accepted:
            raise InputError(f"Stable-Baselines3's {name}={keywords[name]!r} has no equivalent. {remedy}")
    for name, default in (("seed", None), ("target_entropy", "auto")):
        if name in values and values[name] == default:
            del values[name]
    if "device" in values:
        # It may be a `torch.device`.
        values["device"] = str(values["device"]).removesuffix(":0")
    return values


def _take_folder(values: _Values, name: str) -> Path | None:
    folder = values.pop(name, None)
    if not isinstance(folder, str | os.PathLike | None):
        raise InputError(f"{name} must be the path of a folder, not {folder!r}.")
    return None if folder is None else Path(folder)


def _take_objects(values: _Values, env: EnvSource, schedule: optax.Schedule | None) -> UserObjects:
    """Moves the user's Python objects out of the settings, which must fit in a file."""
    target = None
    if isinstance(values.get("target"), CriticTarget):
        target = values["target"]
        values["target"] = "custom"
    return UserObjects(env, values.pop("eval_env", None), target, schedule, values.pop("warmup_policy", None))


def _take_schedules(values: _Values) -> tuple[optax.Schedule | None, ProgressSchedule | None]:
    """Returns a function given as `learning_rate`: in Optax's form, and in Stable-Baselines3's if it came so."""
    if not callable(values.get("learning_rate")):
        return None, None
    schedule = values.pop("learning_rate")
    _set(values, "schedule", "custom", "A function as learning_rate")
    if getattr(schedule, "__module__", "").startswith("optax"):
        return schedule, None
    argument = next(iter(inspect.signature(schedule).parameters), "")
    if any(word in argument for word in ("step", "count", "update")):
        raise InputError(
            f"A function as learning_rate gets the share of training that is left, from 1 to 0, and not {argument!r}. "
            "To count updates, give an Optax schedule; wrap your own in optax.join_schedules([function], [])."
        )
    # `learn` replaces the constant, once it knows the number of steps.
    return optax.constant_schedule(checked("learning_rate", float(schedule(1.0)), NonNegative)), schedule


def _set(values: _Values, name: str, value: object, origin: str) -> None:
    if values.setdefault(name, value) != value:
        raise InputError(f"{origin} means {name}={value!r}, but {name}={values[name]!r} is given too. Give only one.")


def _translate_update_ratio(values: _Values, env: EnvSource) -> Rollout:
    """Stable-Baselines3 makes `gradient_steps` updates after `train_freq` steps of all its environments."""
    if not values.keys() & {"train_freq", "gradient_steps"}:
        return Rollout()
    frequency = values.pop("train_freq", 4 if values["algo"] == "energy" else 1)
    length, unit = frequency if isinstance(frequency, tuple | list) else (frequency, "step")
    rollout = Rollout(checked("train_freq", length, Count), checked("train_freq", unit, Literal["step", "episode"]))
    updates = values.pop("gradient_steps", 1)
    if updates == -1:
        ratio = 1.0
    elif unit == "step":
        n_envs = getattr(env, "num_envs", 1) if is_instance(env) else checked("n_envs", values.get("n_envs", 1), Count)
        ratio = checked("gradient_steps", updates, Count) / (rollout.length * n_envs)
    else:
        raise InputError("A train_freq in episodes needs gradient_steps=-1. For another pace, use updates_per_step.")
    _set(values, "updates_per_step", ratio, "train_freq with gradient_steps")
    return rollout


def _translate_target_interval(values: _Values, rollout: Rollout) -> None:
    """One move of the target networks in every k updates lags as much as a move k times smaller in each."""
    interval = checked("target_update_interval", values.pop("target_update_interval", 1), Count)
    if interval == 1:
        return
    tau = 0.005
    if values["algo"] == "energy":
        # DQN counts environment steps, copies the whole network, and makes no update during a rollout.
        interval = max(interval, rollout.length) * values.get("updates_per_step", 1)
        tau = 1.0
    values["tau"] = checked("tau", values.get("tau", tau), Positive) / max(interval, 1)


def _translate_n_steps(values: _Values) -> None:
    if "n_steps" not in values:
        return
    window = checked("n_steps", values.pop("n_steps"), Count)
    _set(values, "window", window, "n_steps")
    if "batch_size" in values:
        values["batch_size"] = whole_windows(checked("batch_size", values["batch_size"], Count), window)
    if window > 1 and values.get("preset") == "textbook" and "target" not in values:
        # This is the plain n-step return. The preset's own target looks only one step ahead.
        values["target"] = "peng"
        values.setdefault("trace_lambda", 1.0)
        values.setdefault("eta", 1.0)


def _translate_action_noise(values: _Values) -> None:
    given = values.pop("action_noise", None)
    if given is None:
        return
    noise: Any = getattr(given, "base_noise", given)
    if values["algo"] not in ("td3", "ddpg"):
        raise InputError("action_noise is for TD3 and DDPG. To make this policy explore more, raise target_entropy.")
    if type(noise).__name__ != "NormalActionNoise" or np.any(noise._mu) or np.ptp(noise._sigma):
        raise InputError(
            f"action_noise={noise!r} has no equivalent: only NormalActionNoise with mean 0 and one sigma has. "
            "Use exploration_noise, a standard deviation for actions in [-1, 1]."
        )
    _set(values, "exploration_noise", float(np.max(noise._sigma)), "action_noise")


def _translate_ent_coef(values: _Values) -> None:
    ent_coef = values.pop("ent_coef", "auto")
    match = re.fullmatch(r"auto(?:_((?:\d+\.?|\.\d)\d*(?:e-?\d+)?))?", str(ent_coef))
    if match is None:
        raise InputError(
            f"ent_coef={ent_coef!r} has no equivalent: the entropy weight is always tuned. "
            "Write 'auto' or 'auto_0.1', or use initial_alpha and target_entropy."
        )
    if match[1]:
        _set(values, "initial_alpha", float(match[1]), "ent_coef")


def _translate_policy_kwargs(values: _Values) -> None:
    for name, value in (values.pop("policy_kwargs", None) or {}).items():
        if name == "net_arch" and isinstance(value, dict) and value.get("pi") == value.get("qf"):
            value = value.get("pi")
        if name == "net_arch" and isinstance(value, list | tuple):
            _set(values, "hidden", value, "net_arch")
        elif name == "n_critics":
            _set(values, "n_critics", value, "policy_kwargs")
        elif (name, getattr(value, "__name__", value)) not in _ACCEPTED_POLICY_KWARGS.items():
            raise InputError(
                f"policy_kwargs[{name!r}]={value!r} has no equivalent. The networks use ReLU and Adam, and "
                "net_arch or hidden gives the actor and the critics the same sizes."
            )
