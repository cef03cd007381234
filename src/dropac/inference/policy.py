"""A trained policy, which acts through NumPy alone, and its file."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dropac.config import Config
from dropac.errors import InputError
from dropac.inference.actions import Choices
from dropac.inference.archive import read_archive, write_archive
from dropac.inference.network import Encoder, Network, as_network, forward, min_q
from dropac.inference.spaces import Spaces
from dropac.maths.distributions import Categorical, ClippedGaussian, Distribution, SquashedGaussian
from dropac.maths.streams import Purpose, stream

POLICY_FILE = "policy.safetensors"
_SUFFIX = ".safetensors"


def distribution_of(config: Config, discrete: bool) -> Distribution:
    if discrete:
        return Categorical()
    return ClippedGaussian(config.exploration_noise) if config.algo in ("td3", "ddpg") else SquashedGaussian()


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    config: Config
    spaces: Spaces
    encoder: Encoder
    actor: Network
    critics: tuple[Network, ...]
    reward_scale: float
    """What the critics' outputs are multiplied by to be in the reward's units."""
    steps: int
    env_id: str | None
    seen: list[Any] = field(default_factory=list)
    """Marks of the logged episodes that it was trained or selected on, which `ope` leaves out."""
    training: dict[str, Any] = field(default_factory=dict)
    """Optimisers, models and running statistics, with which `SAC.load` goes on learning."""
    rng: np.random.Generator | None = None
    """The source of sampled actions. Unless given, it follows from the run's seed and step."""

    @cached_property
    def distribution(self) -> Distribution:
        return distribution_of(self.config, self.spaces.actions.discrete)

    @cached_property
    def _rng(self) -> np.random.Generator:
        return self.rng or stream(self.config.seed, Purpose.PREDICTION, self.steps)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """The action for one observation, or the actions for a batch, in the environment's units.

        `state` and `episode_start` are there for Stable-Baselines3's callers; `state` comes back unchanged.
        """
        return self.act(self._features(observation), None if deterministic else self._rng), state

    def act(self, features: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """As `predict`, from encoded observations. It samples if given a generator."""
        head = self.head(features)
        if rng is None:
            return self.spaces.actions.from_unit(self.distribution.mode(head))
        return self.spaces.actions.from_unit(self.distribution.to_unit(self.distribution.draw(head, rng)))

    def log_prob(self, features: np.ndarray, action: Any) -> np.ndarray:
        """The log probability or density, in the environment's units, with which sampling gives `action`.

        TD3 and DDPG clip their noise, so a dimension on a bound has a probability and not a density.
        """
        reached = self.spaces.actions.reaches(action)
        log_prob = np.full(reached.shape, -np.inf)
        log_prob[reached] = self._log_prob_inside(features[reached], np.asarray(action)[reached])
        return log_prob

    def _log_prob_inside(self, features: np.ndarray, action: np.ndarray) -> np.ndarray:
        actions, distribution = self.spaces.actions, self.distribution
        unit = actions.to_unit(action)
        log_prob = distribution.log_prob(self.head(features).astype(np.float64), distribution.to_latent(unit))
        if isinstance(actions, Choices):
            return log_prob
        return log_prob - actions.log_volume((np.abs(unit) < 1) | isinstance(distribution, SquashedGaussian))

    def head(self, features: np.ndarray) -> np.ndarray:
        """The actor's output, from which `distribution` gives actions and their densities."""
        is_plain = not self.config.normalise_observations and self.spaces.observations.is_plain
        return forward(self.actor, features if is_plain else self.encoder(features))

    def env_kwargs_for(self, env: Any) -> dict[str, Any]:
        """The constructor's arguments that it was trained with, if `env` is that environment's id."""
        return self.config.env_kwargs if isinstance(env, str) and env == self.env_id else {}

    def q_value(self, observation: Any, action: Any) -> Any:
        """The critics' lowest estimate in the reward's own units: a number, or one for each of a batch."""
        features, unit = self._features(observation), self.spaces.actions.to_unit(action).astype(np.float32)
        if features.shape[:-1] != unit.shape[:-1]:
            raise InputError("q_value needs one action for each observation.")
        value = min_q(self.critics, self.encoder(features), unit, self.config.normalise_critic)
        return value * self.reward_scale

    def _features(self, observation: Any) -> np.ndarray:
        features = self.spaces.observations.encode(observation)
        if fault := self.spaces.observations.first_non_finite(features):
            raise InputError(f"Cannot act: {fault}.")
        return features

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes one self-contained file. A name with no extension gets `.safetensors`."""
        target = Path(path) if Path(path).suffix else Path(f"{Path(path)}{_SUFFIX}")
        write_archive(target, "policy", self.to_tree())
        return target

    def to_tree(self) -> dict[str, Any]:
        return {
            "config": self.config.to_tree(),
            "spaces": self.spaces.to_tree(),
            "encoder": self.encoder,
            "actor": self.actor,
            "critics": self.critics,
            "reward_scale": self.reward_scale,
            "steps": self.steps,
            "env_id": self.env_id,
            "seen": self.seen,
            "training": self.training,
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Policy":
        return cls(
            config=Config.from_stored(tree["config"]),
            spaces=Spaces.from_tree(tree["spaces"]),
            encoder=Encoder(*tree["encoder"]),
            actor=as_network(tree["actor"]),
            critics=tuple(map(as_network, tree["critics"])),
            reward_scale=tree["reward_scale"],
            steps=tree["steps"],
            env_id=tree["env_id"],
            seen=tree["seen"],
            training=tree["training"],
        )

    def __repr__(self) -> str:
        return f"<Policy: {self.config.algo} with {self.config.target}, {self.steps:,} steps>"


def load(path: str | os.PathLike[str], seed: int | None = None) -> Policy:
    """Reads a saved policy. It runs no code, and needs only NumPy and safetensors.

    Args:
        path: A policy file, or a run folder that holds one policy.
        seed: Makes sampled actions repeat. Without it, they differ each time that the policy is loaded.
    """
    with read_archive(find_policy_file(Path(path)), "policy") as tree:
        return replace(Policy.from_tree(tree), rng=np.random.default_rng(seed))


def find_policy_file(path: Path) -> Path:
    """Returns the file that `path` names, with or without its extension, or the one policy in that folder."""
    # Stable-Baselines3's callbacks name our files .zip, and its users leave that extension out.
    stem = str(path).removesuffix(".zip")
    for candidate in (path, Path(stem + _SUFFIX), Path(stem + ".zip"), path / POLICY_FILE):
        if candidate.is_file():
            return candidate
    # macOS leaves a hidden `._NAME` beside each file that it copies.
    found = sorted(path.glob(f"[!.]*/{POLICY_FILE}")) or sorted(path.glob(f"[!.]*{_SUFFIX}"))
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} policies. Name one of them, such as {found[0]}.")
    if not found:
        raise InputError(f"There is no policy at {path}. Give a {_SUFFIX} file, or a run folder.")
    return found[0]
