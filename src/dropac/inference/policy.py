"""A trained policy, which acts through NumPy alone, and its file."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dropac.config import Config
from dropac.errors import InputError
from dropac.inference.actions import Choices
from dropac.inference.archive import read_archive, write_archive
from dropac.inference.encoder import Encoder
from dropac.inference.history import History, Memory
from dropac.inference.network import MLP, Params, QNetwork, as_params
from dropac.inference.spaces import Spaces
from dropac.inference.trees import TreeActor
from dropac.maths.arrays import Array, namespace
from dropac.maths.distributions import Categorical, ClippedGaussian, Distribution, SquashedGaussian
from dropac.maths.streams import Purpose, stream
from dropac.maths.stretch import stretched

POLICY_FILE = "policy.safetensors"
BEST_FILE = "best.safetensors"
CLOSED_LOGIT = np.array(-1e30, np.float32)
"""Of an action that is not open. It is finite, because one-hot actions multiply log probabilities by 0."""
_SUFFIX = ".safetensors"


def distribution_of(config: Config, discrete: bool) -> Distribution:
    if discrete:
        return Categorical()
    return ClippedGaussian(config.exploration_noise) if config.algo in ("td3", "ddpg") else SquashedGaussian()


def actor_network_of(config: Config, actions: int, discrete: bool) -> MLP:
    """A Gaussian actor has two outputs for each action: the means come first, and then the log spreads."""
    is_gaussian = isinstance(distribution_of(config, discrete), SquashedGaussian)
    return MLP(config.hidden, 2 * actions if is_gaussian else actions)


def q_network_of(config: Config, actions: int, discrete: bool) -> QNetwork:
    return QNetwork(actions, discrete, config.hidden, config.normalise_critic)


def masked(head: Array, masks: Array | None) -> Array:
    """Returns logits with which the discrete actions that `masks` does not mark have a probability of 0."""
    return head if masks is None else namespace(head).where(masks, head, CLOSED_LOGIT)


class CrossFit(NamedTuple):
    """For each row that a policy learned from: its fold, and the choice of a policy learned without that fold."""

    folds: np.ndarray
    choices: np.ndarray
    """Indices of the policy's labels, or [rows, dimensions] continuous actions."""


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained actor and its critics. `dropac.load` and `agent.policy` give one."""

    config: Config
    spaces: Spaces
    encoder: Encoder
    actor: Params
    critics: tuple[Params, ...]
    reward_scale: float
    """The critics' outputs are multiplied by this to be in the reward's units."""
    steps: int
    env_id: str | None
    seen: list[Any] = field(default_factory=list)
    """Fingerprints of the logged episodes that it was trained or selected on, which `ope` leaves out."""
    training: dict[str, Any] = field(default_factory=dict)
    """The optimisers, models and running statistics with which `SAC.load` goes on learning."""
    value_offset: float = 0.0
    """The constant that the critics' outputs leave out."""
    value_stretch: float = 0.0
    """The stretch of the critics' outputs (see `maths.stretch`)."""
    trees: TreeActor | None = None
    """For a policy that stopped by itself on a one-step log: what acts and predicts in place of the networks."""
    cross_fit: CrossFit | None = None
    """With it, `ope` scores the rows in `seen` by these choices, and leaves none of them out."""
    masked: bool = False
    """Whether it was trained where only some actions were open."""
    rng: np.random.Generator | None = None
    """The source of sampled actions. Unless given, it follows from the run's seed and step."""

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> tuple[NDArray[Any], Any]:
        """Returns the action or actions, in the environment's units, and the state for the next call.

        Args:
            observation: One observation or a batch. A dict, a data frame or a row of one is matched by name.
            state: For a policy with a history: the state that the last call returned, or None at an episode's start.
            episode_start: Whether each observation is an episode's first, at which its state is wiped.
            deterministic: If false, the action is sampled.
            action_masks: Whether each discrete action is open, in the order of `policy.actions`: one row of booleans,
                or one for each observation.
        """
        values = self._values(observation)
        masks = None if action_masks is None else self._checked_masks(action_masks, values)
        rng = None if deterministic else self._rng
        if not self.history:
            return self.act(values, rng, masks), state
        return self.act_from(self.history.seeing(state, values, episode_start), rng, masks)

    def q_value(self, observation: Any, action: Any, state: Any = None) -> Any:
        """Returns the critics' lowest estimate, in the reward's own units. SAC's includes its entropy bonus.

        Args:
            observation: One observation or a batch, as for `predict`.
            action: One action for each observation.
            state: As for `predict`. With an `action_delay`, Q is of the observation at which the action takes effect.
        """
        values = self._values(observation)
        if self.history:
            values = self.history.stacked(*self.history.seeing(state, values))
        unit = self.spaces.actions.to_unit(action).astype(np.float32)
        if values.shape[:-1] != unit.shape[:-1]:
            raise InputError("q_value needs one action for each observation.")
        if self.trees is not None:
            return self.trees.q(self.encoder(values), unit).astype(float) * self.reward_scale + self.value_offset
        network = q_network_of(self.config, self.spaces.actions.size, self.spaces.actions.discrete)
        output = network.min_q(self.critics, self.encoder(values), unit)
        return stretched(output, self.value_stretch) * self.reward_scale + self.value_offset

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes one self-contained file, and returns its path. A name with no extension gets `.safetensors`."""
        target = _as_path(path)
        if target.name in ("", ".."):
            raise InputError(f"{os.fspath(path)!r} is a folder. Give the name of the file to write.")
        if not target.suffix:
            target = target.with_suffix(_SUFFIX)
        write_archive(target, "policy", self.to_tree())
        return target

    @property
    def actions(self) -> list[int | str] | None:
        """The labels of the discrete actions, in the order that `action_masks` has. None if they are continuous."""
        return self.spaces.actions.labels.tolist() if isinstance(self.spaces.actions, Choices) else None

    @cached_property
    def distribution(self) -> Distribution:
        return distribution_of(self.config, self.spaces.actions.discrete)

    @cached_property
    def history(self) -> History:
        return History.of(self.config, self.spaces.observations.categories, self.spaces.actions.size)

    @cached_property
    def network(self) -> MLP:
        return actor_network_of(self.config, self.spaces.actions.size, self.spaces.actions.discrete)

    def head(self, values: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Returns the actor's output, from which `distribution` gives actions and their densities.

        `masks` marks the discrete actions that are open. Any other gets a probability of 0.
        """
        if self.trees is not None:
            head = self.trees.head(self.encoder(values))
        else:
            is_plain = not self.config.normalise_observations and self.spaces.observations.is_plain
            head = self.network.apply(self.actor, values if is_plain else self.encoder(values))
        return masked(head, masks)

    def act(
        self, values: np.ndarray, rng: np.random.Generator | None = None, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """As `predict`, from an observation's values, stacked if it has a history. It samples if given a generator."""
        return self.spaces.actions.from_unit(self._unit_action(self.head(values, masks), rng))

    def act_from(
        self, memory: Memory, rng: np.random.Generator | None = None, masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, Memory]:
        """As `act`, for a policy with a history. Also returns the memory with this action in it."""
        unit = self._unit_action(self.head(self.history.stacked(*memory), masks), rng)
        return self.spaces.actions.from_unit(unit), memory.after(unit)

    def log_prob(self, values: np.ndarray, action: Any, masks: np.ndarray | None = None) -> np.ndarray:
        """Returns the log probability or density, in the environment's units, with which sampling gives each action.

        TD3 and DDPG clip their noise, so a dimension on a bound has a probability and not a density.
        """
        actions, distribution = self.spaces.actions, self.distribution
        reached = actions.reaches(action)
        unit = actions.to_unit(np.asarray(action)[reached])
        log_prob = np.full(reached.shape, -np.inf)
        head = self.head(values[reached], None if masks is None else masks[reached])
        log_prob[reached] = distribution.log_prob(head.astype(float), distribution.to_latent(unit))
        if not isinstance(actions, Choices):
            log_prob[reached] -= actions.log_volume((np.abs(unit) < 1) | isinstance(distribution, SquashedGaussian))
        return log_prob

    def env_kwargs_for(self, env: Any) -> dict[str, Any]:
        """Returns the constructor's arguments that it was trained with, if `env` is that environment's id."""
        if not isinstance(env, str) or self.env_id is None:
            return {}
        # An id may be given, or stored, without its version.
        ids = {env, self.env_id}
        same = len(ids) == 1 or any(name.rpartition("-v")[0] in ids for name in ids)
        return self.config.env_kwargs if same else {}

    def to_tree(self) -> dict[str, Any]:
        return {
            "config": self.config.to_tree(),
            "spaces": self.spaces.to_tree(),
            "encoder": self.encoder,
            "actor": self.actor,
            "critics": self.critics,
            "reward_scale": self.reward_scale,
            "value_offset": self.value_offset,
            "value_stretch": self.value_stretch,
            "trees": self.trees,
            "cross_fit": self.cross_fit,
            "masked": self.masked,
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
            actor=as_params(tree["actor"]),
            critics=tuple(map(as_params, tree["critics"])),
            reward_scale=tree["reward_scale"],
            value_offset=tree["value_offset"],
            value_stretch=tree.get("value_stretch", 0.0),
            trees=TreeActor.from_tree(tree["trees"]) if tree.get("trees") else None,
            cross_fit=CrossFit(*tree["cross_fit"]) if tree.get("cross_fit") else None,
            masked=tree.get("masked", False),
            steps=tree["steps"],
            env_id=tree["env_id"],
            seen=tree["seen"],
            training=tree["training"],
        )

    def __repr__(self) -> str:
        if self.trees is not None:
            return f"<Policy: {len(self.trees.rewards.terms.leaves):,} trees, from a one-step log>"
        return f"<Policy: {self.config.algo} with {self.config.target}, {self.steps:,} steps>"

    @cached_property
    def _rng(self) -> np.random.Generator:
        return self.rng or stream(self.config.seed, Purpose.PREDICTION, self.steps)

    def _unit_action(self, head: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        distribution = self.distribution
        return distribution.mode(head) if rng is None else distribution.to_unit(distribution.draw(head, rng))

    def _values(self, observation: Any) -> np.ndarray:
        values = self.spaces.observations.encode(observation)
        if fault := self.spaces.observations.first_non_finite(values):
            raise InputError(f"Cannot act: {fault}.")
        return values

    def _checked_masks(self, action_masks: ArrayLike, values: np.ndarray) -> np.ndarray:
        actions = self.spaces.actions
        if not isinstance(actions, Choices):
            raise InputError("action_masks is for discrete actions, and this policy's are continuous. Leave it out.")
        masks = actions.open_choices(action_masks)
        if masks.shape not in ((actions.size,), (1, actions.size), (*values.shape[:-1], actions.size)):
            raise InputError(
                f"action_masks has shape {masks.shape}. Give a boolean for each of the {actions}: "
                "one row of them, or a row for each observation."
            )
        if masks.dtype != bool and not np.isin(masks, (0, 1)).all():
            raise InputError("action_masks holds something other than true and false, or 1 and 0. Give only those.")
        if not masks.any(-1).all():
            raise InputError("action_masks leaves no action open for an observation. Open at least one.")
        return (masks[0] if masks.shape[:-1] == (1,) else masks).astype(bool)


def load(path: str | os.PathLike[str], seed: int | None = None) -> Policy:
    """Reads a saved policy. It runs no code, and needs only NumPy and safetensors.

    Args:
        path: A policy file, or a run folder that holds one policy.
        seed: Makes sampled actions repeat. Without it, they differ each time that the policy is loaded.
    """
    with read_archive(find_policy_file(_as_path(path)), "policy") as tree:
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


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A policy is saved and loaded by its path, and not through a {type(path).__name__}.")
    return Path(path)
