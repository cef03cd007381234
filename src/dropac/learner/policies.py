"""How a policy proposes the action that is bootstrapped from, and how it improves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Float

from dropac.config import Config
from dropac.maths.arrays import Array
from dropac.maths.distributions import SquashedGaussian


class Proposal(NamedTuple):
    action: Array
    entropy: Array
    """−log π of the action for a policy that earns an entropy bonus, else 0."""


class PolicyRule(Protocol):
    outputs_per_action: ClassVar[int]
    has_target_actor: ClassVar[bool]

    @property
    def target_entropy(self) -> float | None:
        """The entropy that α is tuned to hold, or None for a policy with no α."""

    def propose(self, head: Array, noise: Array) -> Proposal: ...

    def loss(self, head: Array, noise: Array, q: Callable[[Array], Array], alpha: Array) -> tuple[Array, Array]:
        """Each row's loss, and its entropy. `q` values an action at these rows' states."""


@dataclass(frozen=True)
class Soft:
    """SAC (Haarnoja et al. 2018)."""

    target_entropy: float
    outputs_per_action: ClassVar[int] = 2
    has_target_actor: ClassVar[bool] = False

    def propose(self, head: Float[Array, "rows outputs"], noise: Float[Array, "rows actions"]) -> Proposal:
        gaussian = SquashedGaussian()
        latent = gaussian.sample(head, noise)
        return Proposal(gaussian.to_unit(latent), -gaussian.log_prob(head, latent))

    def loss(self, head: Array, noise: Array, q: Callable[[Array], Array], alpha: Array) -> tuple[Array, Array]:
        action, entropy = self.propose(head, noise)
        return -q(action) - alpha * entropy, entropy


@dataclass(frozen=True)
class Deterministic:
    """DDPG (Lillicrap et al. 2016) and, with smoothing noise, TD3 (Fujimoto et al. 2018)."""

    smoothing_noise: float
    smoothing_clip: float
    saturation_penalty: float
    target_entropy: None = None
    outputs_per_action: ClassVar[int] = 1
    has_target_actor: ClassVar[bool] = True

    def propose(self, head: Float[Array, "rows actions"], noise: Float[Array, "rows actions"]) -> Proposal:
        smoothing = (self.smoothing_noise * noise).clip(-self.smoothing_clip, self.smoothing_clip)
        return Proposal((jnp.tanh(head) + smoothing).clip(-1, 1), jnp.zeros(len(head)))

    def loss(self, head: Array, noise: Array, q: Callable[[Array], Array], alpha: Array) -> tuple[Array, Array]:
        return self.saturation_penalty * (head**2).sum(-1) - q(jnp.tanh(head)), jnp.zeros(len(head))


def policy_rule(config: Config, actions: int) -> PolicyRule:
    if config.algo == "sac":
        usual_entropy = -actions if config.preset == "textbook" else -actions / 2
        return Soft(float(usual_entropy if config.target_entropy is None else config.target_entropy))
    return Deterministic(config.target_policy_noise, config.target_noise_clip, config.saturation_penalty)
