"""One interface for stepping plain environments, Gymnasium's vector environments and Stable-Baselines3's."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from dropac.envs import snapshot, wrappers
from dropac.envs.noise import CLEAN_REWARD, as_reward
from dropac.envs.spaces import describe
from dropac.envs.wrappers import AnyEnv
from dropac.errors import InputError, TrainingError
from dropac.inference.actions import Choices
from dropac.inference.spaces import Spaces

Observation = Any
"""An array or a number, or a dict or tuple of observations."""
Info = dict[str, Any]

_ORIGINAL_REWARD = "reward_before_vec_normalize"
_SUSPECT_ENDINGS = 3


class Transition(NamedTuple):
    """What one environment returned for one action."""

    next_values: np.ndarray
    """The true next observation, also where the environment has since been reset."""
    reward: float
    """The reward to learn from."""
    clean_reward: float
    """The reward without noise, for reports only. NaN if the environment does not know it."""
    terminated: bool
    truncated: bool
    info: Info

    @property
    def observed_reward(self) -> float:
        """The reward with its noise, in the task's own units: as it was before `VecNormalize` scaled it."""
        return self.info.get(_ORIGINAL_REWARD, self.reward)


class Stepper(ABC):
    """Steps `count` environments together, and resets those whose episode ends."""

    values: np.ndarray
    """[count, size]: what each environment shows now. The array is replaced, never edited."""
    observations: list[Observation]
    """The same, as the environments gave it."""
    masks: np.ndarray | None = None
    """[count, actions]: the discrete actions that are open now, or None if the environments do not say."""
    resets_itself = True
    """If false, there is one plain environment, and the caller resets it after an episode."""
    last_actions: np.ndarray
    source: object = None
    """The id, function or instance that the environments came from."""

    def __init__(
        self, envs: Sequence[AnyEnv], count: int, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        self.envs = list(envs)
        self.count = count
        self.observation_space = observation_space
        self.action_space = action_space
        self.own_spaces = describe(observation_space, action_space)
        self.own_spaces.observations.normalised = wrappers.normalises_observations(envs[0])
        self.continue_episodes: bool | None = None
        """The user's choice for `can_continue`. True takes their word that the environments hide no change."""
        self._paused_at: list[int] | None = None
        self.serve(self.own_spaces)

    def serve(self, spaces: Spaces) -> None:
        """Gives values and takes actions as a policy with these spaces does. Refuses one that cannot act here."""
        if spaces.observations.normalised and not self.own_spaces.observations.normalised:
            raise InputError(
                "The policy was trained behind VecNormalize or NormalizeObservation, and this environment has neither. "
                "Wrap both in the same way, or neither: dropac normalises observations itself."
            )
        self.spaces = spaces.acting_in(self.own_spaces)
        self._read = spaces.observations.reader_of(self.own_spaces.observations)

    def serve_columns(self) -> None:
        """Gives each observation as its raw numbers, the columns of a log, in place of values."""
        self.spaces = self.own_spaces
        self._read = self.own_spaces.observations.flatten

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Starts a new episode in every environment."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        """Returns a transition for each environment, or None for one that spent this step on a reset."""

    def show(self, observations: Sequence[Observation]) -> None:
        """Sets the current observations and their values."""
        self.observations = list(observations)
        self.values = np.array([self._encode(observation) for observation in observations])

    @cached_property
    def vec_env(self) -> AnyEnv:
        """The same environments as a `VecEnv` of Stable-Baselines3. One that is a vector already stays as it is."""
        if not isinstance(self.envs[0], gym.Env):
            return self.envs[0]
        try:
            from stable_baselines3.common.vec_env import DummyVecEnv
        except ImportError as error:
            raise InputError(
                "A VecEnv needs Stable-Baselines3. Run pip install stable-baselines3, or use your own environment."
            ) from error
        return DummyVecEnv([partial(self.envs.__getitem__, index) for index in range(self.count)])

    def pause(self) -> None:
        """Notes the state in which the environments are left, for `can_continue`."""
        self._paused_at = [snapshot.fingerprint(env) for env in self.envs]

    def can_continue(self) -> bool:
        """Returns whether the environments are known to be as `pause` left them, so that their episodes can go on."""
        # A robot moves on while training is paused, and nothing in its Python object shows it.
        trusted = self.continue_episodes
        if trusted is None:
            trusted = all(map(snapshot.shows_every_change, self.envs))
        return trusted and self._paused_at == [snapshot.fingerprint(env) for env in self.envs]

    @cached_property
    def _ask_masks(self) -> Callable[[], Sequence[Any]] | None:
        methods = [wrappers.find_method(env, "action_masks", of_all=True) for env in self.envs]
        if methods[0] is None or not isinstance(self.envs[0], gym.Env):
            return methods[0]
        return lambda: [method() for method in methods if method]

    def _show_masks(self, infos: Sequence[Info | None], is_idle: Any = False) -> None:
        """Sets `masks`. An environment that `is_idle` has ended, and will ignore its action."""
        own = self.own_spaces.actions
        if not isinstance(own, Choices):
            return
        given = self._ask_masks() if self._ask_masks else [(info or {}).get("action_mask") for info in infos]
        if all(mask is None for mask in given):
            self.masks = None
            return
        each = [np.ones(own.size) if mask is None else own.open_choices(mask) for mask in given]
        if any(mask.shape != (own.size,) for mask in each):
            raise InputError(f"An action mask must have one boolean for each of the {own}.")
        masks = np.array(each, bool)
        if self.spaces.actions is not own:
            masks = masks[:, own.indices(cast(Choices, self.spaces.actions).labels)]
        self.masks = masks | np.reshape(is_idle, (-1, 1))
        if not self.masks.any(1).all():
            raise InputError("The action mask leaves none of the policy's actions open. End the episode there.")

    def _encode(self, observation: Observation) -> np.ndarray:
        values = self._read(observation)
        if values.ndim != 1:
            raise InputError(f"The environment's observation does not fit its space, {self.observation_space}.")
        return values

    def _transition(
        self, observation: Observation, reward: object, terminated: object, truncated: object, info: Info | None
    ) -> Transition:
        paid = reward if type(reward) is float else as_reward(reward)
        info = info or {}
        clean = _clean_reward(info[CLEAN_REWARD]) if CLEAN_REWARD in info else info.get(_ORIGINAL_REWARD, paid)
        return Transition(self._encode(observation), paid, clean, bool(terminated), bool(truncated), info)


class PlainStepper(Stepper):
    """Steps ordinary Gymnasium environments one after another."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        if not (hasattr(envs[0], "observation_space") and hasattr(envs[0], "action_space")):
            raise InputError("The environment must set observation_space and action_space in its constructor.")
        super().__init__(envs, len(envs), envs[0].observation_space, envs[0].action_space)

    def reset(self, seed: int) -> None:
        observations, infos = zip(*(_reset(env, seed + index) for index, env in enumerate(self.envs)), strict=True)
        self.show(observations)
        self._show_masks(infos)

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        self.last_actions = actions
        transitions = []
        observations = []
        values = []
        infos = []
        discrete = self.spaces.actions.discrete
        for index, env in enumerate(self.envs):
            result = env.step(actions[index] if discrete else actions[index, ...])
            if len(result) != 5:
                raise InputError(
                    "The environment's step must return (observation, reward, terminated, truncated, info)."
                )
            transition = self._transition(*result)
            transitions.append(transition)
            resets = self.resets_itself and (transition.terminated or transition.truncated)
            shown = env.reset() if resets else result
            observations.append(shown[0])
            infos.append(shown[-1])
            values.append(self._encode(shown[0]) if resets else transition.next_values)
        if discrete:
            self._show_masks(infos, not self.resets_itself and (transition.terminated or transition.truncated))
        self.observations = observations
        # A view costs a third of a copy.
        self.values = values[0][None] if self.count == 1 else np.array(values)
        return transitions


class _BatchStepper(Stepper):
    """Steps one environment that holds several, in this process or in workers."""

    def __init__(self, env: AnyEnv, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__([env], env.num_envs, observation_space, action_space)
        self.env = env
        self._uses_workers = wrappers.uses_workers(env)
        self._core = env.unwrapped
        inner_envs = self._core.envs if type(self._core).__name__ in ("SyncVectorEnv", "DummyVecEnv") else []
        self._copying = [wrappers.CopyLastObservation(inner) for inner in inner_envs]
        self._suspect_endings: int | None = 0 if self._uses_workers else None
        """Endings that looked overwritten; None once it is known that the environments do not overwrite them."""

    def _step_batch(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.last_actions = actions
        if not self._copying:
            return self._call(self.env.step, actions)
        # A vector that resets in the same step keeps the last observation without copying it.
        own_envs = self._core.envs
        self._core.envs = self._copying
        try:
            return self.env.step(actions)
        finally:
            self._core.envs = own_envs

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a function that uses the environments, and explains the error that a dead worker causes."""
        try:
            return function(*arguments)
        except (EOFError, ConnectionError) as error:
            if not self._uses_workers:
                raise
            raise TrainingError(
                f"A worker process of the vector environment has died ({type(error).__name__}). It crashed or ran "
                "out of memory. To see the cause, step the environments in this process, with SyncVectorEnv or "
                "DummyVecEnv."
            ) from error

    def _values_after(self, transition: Transition | None, observation: Observation) -> np.ndarray:
        if transition is None or transition.terminated or transition.truncated:
            return self._encode(observation)
        return transition.next_values

    def _advance(self, observations: list[Observation], transitions: Sequence[Transition | None]) -> None:
        """Shows the new observations. Refuses workers in which a reset overwrites an episode's last observation."""
        before = self.values
        self.observations = observations
        self.values = np.array([*map(self._values_after, transitions, observations)])
        if self._suspect_endings is None:
            return
        # Workers send copies, so only the values can show it. No value is bootstrapped from a terminated episode.
        for previous, transition, first in zip(before, transitions, self.values, strict=True):
            if transition is None or not transition.truncated:
                continue
            if not np.array_equal(transition.next_values, first):
                self._suspect_endings = None
                return
            self._suspect_endings += not np.array_equal(previous, first)
        if self._suspect_endings >= _SUSPECT_ENDINGS:
            raise InputError(
                "Each episode's last observation is the next episode's first, so the environment seems to reuse its "
                "observation array. Return a copy from step, or use SyncVectorEnv or DummyVecEnv."
            )


class VectorStepper(_BatchStepper):
    """Steps a Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env, env.single_observation_space, env.single_action_space)
        # Gymnasium's own vector environments share their metadata with every other of the same task.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.resetting = np.zeros(self.count, bool)
        """Which environments will spend the next step on a reset."""
        if self.mode is not AutoresetMode.SAME_STEP:
            # Nothing is reset during the step, so nothing can be overwritten.
            self._copying = []
            self._suspect_endings = None

    def reset(self, seed: int) -> None:
        self.resetting = np.zeros(self.count, bool)
        batch, infos = self._call(_reset, self.env, seed)
        self.show(_unbatch(batch))
        self._show_masks(self._each_info(infos))

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        batch, rewards, terminated, truncated, infos = self._step_batch(actions)
        observations = _unbatch(batch)
        ended = np.logical_or(terminated, truncated)
        transitions: list[Transition | None] = []
        shown = self._each_info(infos)
        for i, (observation, info) in enumerate(zip(observations, shown, strict=True)):
            if ended[i] and self.mode is AutoresetMode.SAME_STEP:
                observation = info["final_obs"] if isinstance(infos, list) else infos["final_obs"][i]
                info = info.get("final_info", {})
            transition = self._transition(observation, rewards[i], terminated[i], truncated[i], info)
            transitions.append(None if self.resetting[i] else transition)
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            batch, infos = self.env.reset(options={"reset_mask": ended})
            observations = _unbatch(batch)
            shown = [new if ends else old for new, old, ends in zip(self._each_info(infos), shown, ended, strict=True)]
        self._advance(observations, transitions)
        self._show_masks(shown, self.resetting)
        return transitions

    def _each_info(self, infos: Info | list[Info] | None) -> list[Info]:
        return infos if isinstance(infos, list) else [_info_of(infos or {}, i) for i in range(self.count)]


class StableBaselinesStepper(_BatchStepper):
    """Steps a `VecEnv` of Stable-Baselines3."""

    def __init__(self, env: AnyEnv) -> None:
        super().__init__(env, env.observation_space, env.action_space)
        self._normaliser = wrappers.find_vec_normalize(env)

    def reset(self, seed: int) -> None:
        self.env.seed(seed)
        self.show(_unbatch(self._call(self.env.reset)))
        self._show_masks(self._core.reset_infos)

    def step(self, actions: np.ndarray) -> Sequence[Transition | None]:
        batch, rewards, dones, infos = self._step_batch(actions)
        observations = _unbatch(batch)
        if self._normaliser is not None:
            originals = self._normaliser.get_original_reward().tolist()
            infos = [info | {_ORIGINAL_REWARD: reward} for info, reward in zip(infos, originals, strict=True)]
        transitions = []
        for observation, reward, done, info in zip(observations, rewards, dones, infos, strict=True):
            last = info["terminal_observation"] if done else observation
            truncated = done and info.get("TimeLimit.truncated", False)
            transitions.append(self._transition(last, reward, done and not truncated, truncated, info))
        self._advance(observations, transitions)
        firsts = self._core.reset_infos
        self._show_masks([first if done else info for first, info, done in zip(firsts, infos, dones, strict=True)])
        return transitions


def _reset(env: gym.Env | VectorEnv, seed: int) -> tuple[Observation, Any]:
    """Resets `env`. Refuses one that has the interface of the old Gym library."""
    remedy = "Write it as reset(self, *, seed=None, options=None), or wrap an old Gym environment with Shimmy."
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise InputError(f"The environment's reset must take seed and options. {remedy}") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | list | None)):
        raise InputError(f"The environment's reset must return (observation, info). {remedy}")
    return result


def _clean_reward(value: object) -> float:
    clean = as_reward(value, f"info[{CLEAN_REWARD!r}]")
    if math.isfinite(clean):
        return clean
    warnings.warn(f"info[{CLEAN_REWARD!r}] is not finite, so that episode's clean return is unknown.", stacklevel=1)
    return math.nan


def _unbatch(batch: Observation) -> list[Observation]:
    """Returns each environment's observation."""
    if isinstance(batch, dict):
        return [dict(zip(batch, parts, strict=True)) for parts in _unbatch(tuple(batch.values()))]
    return list(zip(*map(_unbatch, batch), strict=True)) if isinstance(batch, tuple) else list(batch)


def _info_of(infos: Info, index: int) -> Info:
    """Returns one environment's share of a vector's info, in which `_key` marks the environments that gave `key`."""
    return {
        key: _info_of(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][index]
    }
