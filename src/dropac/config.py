"""Every setting of a run: the one schema for Python keywords, flags, TOML files and `config.json`."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from dropac.checks import Cap, Count, Finite, Fraction, NonNegative, Positive, Rate, Rule, Whole, checked
from dropac.errors import InputError, did_you_mean

Algo = Literal["sac", "td3", "ddpg", "energy"]
TargetName = Literal["dr", "dr-separate", "peng", "reward-model", "td", "eq3.1", "eq3.2", "custom"]


@dataclass(frozen=True)
class Config:
    """The defaults shown are those of SAC with `dr`; the algorithm, preset and target change some."""

    algo: Algo = "sac"
    """The base algorithm. On the command line, discrete actions choose `energy` unless this is set."""
    target: TargetName = "dr"
    """What the critic regresses on. `custom` stands for a target of your own, given in Python."""
    preset: Literal["default", "textbook"] = "default"
    """`textbook` is the plain algorithm: 2x256 units, batch 256, and `td` unless a target is named."""
    seed: Whole = 0
    """Seeds every random stream of the run."""
    noise: str | None = None
    """Corrupt rewards on purpose, as KIND:LEVEL, such as gaussian:3."""
    gamma: Fraction = 0.99
    """The discount."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the environment's constructor."""
    n_envs: Count = 1
    """Copies of the environment that feed the learner."""

    window: Count = 4
    """Consecutive steps in a window, and so the longest trace."""
    trace_lambda: Fraction = 1.0
    """λ in the trace coefficient c = λ·min(c_max, ρ)^p."""
    ratio_power: Fraction = 0.25
    """p in the trace coefficient. 1 is Retrace; less gives longer traces."""
    ratio_cap: Cap = 1.0
    """c_max in the trace coefficient."""
    eta: Fraction | None = None
    """Share of the reward model's residual that is kept: 1 is the raw reward. It adapts unless set."""
    reward_inputs: Literal["transition", "state-action"] = "transition"
    """What the reward model reads: (s, a, s') or (s, a)."""
    reward_hidden: tuple[Count, ...] = (64, 64)
    """Units in each hidden layer of the reward model."""
    reward_decay: NonNegative = 2.0
    """The reward model's weight decay, which keeps it from learning the noise. It weakens as data accumulates.
    Off for discrete actions and from a log."""
    model_batch: Literal["separate", "shared"] = "separate"
    """Whether the models train on a minibatch of their own or on the critic's."""

    hidden: tuple[Count, ...] = (128, 128)
    """Units in each hidden layer of the actor and the critics."""
    n_critics: Count = 2
    """Critics whose minimum is taken: 1 for DDPG and for discrete actions."""
    normalise_critic: bool = True
    """RMS-normalise the critics' hidden layers."""
    normalise_observations: bool = True
    """Standardise observations by their running mean and standard deviation."""
    average_actor: bool = False
    """SAC, TD3, DDPG: act with the Polyak average of the actor, which is steadier. On for a continuous log."""
    policy_tau: Rate = 0.004
    """SAC: the policy that is saved, scored and asked to predict is a Polyak average of the actor at this rate, while
    the actor itself explores. 1 is the actor. `average_actor` overrides it."""
    scale_rewards: bool = True
    """Divide rewards by their running root mean square, times `reward_unit`."""
    reward_unit: Positive = 4.0
    """Keeps values within the range that a normalised critic learns quickly."""

    batch_size: Count = 128
    """Rows in a minibatch: a multiple of the window."""
    learning_rate: Positive = 2e-3
    """The critic's learning rate."""
    schedule: str | None = None
    """Decay every learning rate to zero: linear:UPDATES or cosine:UPDATES."""
    actor_lr_scale: Positive = 1.0
    """The actor's learning rate, as a multiple of the critic's."""
    model_lr_scale: Positive = 0.15
    """The reward and value models' learning rate, as a multiple of the critic's."""
    tau: Rate = 0.02
    """Polyak rate of the target networks, applied at each actor update."""
    policy_delay: Count = 2
    """Critic updates for each actor update."""
    updates_per_step: Positive = 1.0
    """Critic updates for each transition."""
    learning_starts: Whole = 2000
    """Warm-up steps before the first update. Unless set, SAC, TD3 and DDPG take this many for each action dimension,
    up to 5,000."""
    buffer_size: Count = 1_000_000
    """Transitions that the replay buffer holds."""
    recency: Positive = 2.0
    """How much replay favours new rows: a sampled row's age is the buffer's times u^recency. 1 is uniform."""

    target_entropy: Finite | None = None
    """SAC, energy: the entropy to hold. Unless set, `action_entropy` for each action dimension, or for discrete
    actions half the log of their number, counting at most 4."""
    action_entropy: Finite = 0.0
    """SAC, energy: the entropy to hold for each continuous action dimension, on actions in [-1, 1]."""
    initial_alpha: Positive = 0.1
    """SAC, energy: the entropy weight at the start."""
    exploration_noise: Positive = 0.2
    """TD3, DDPG: standard deviation of the exploration noise, for actions in [-1, 1]."""
    target_policy_noise: NonNegative = 0.2
    """TD3: standard deviation of the noise that smooths the next value."""
    target_noise_clip: NonNegative = 0.5
    """TD3: the bound on that noise."""
    saturation_penalty: NonNegative = 1e-3
    """TD3, DDPG: weight of the penalty that keeps the actor's tanh from saturating."""
    round_length: Count = 16
    """Energy: actor updates in a round, during which the policy π_k is frozen."""
    rounds: Count | None = None
    """Energy: K. If set, β_k and τ_k follow the paper's schedules for that many rounds."""
    kl_weight: Positive = 0.1
    """Energy: β, the weight of KL(π ‖ π_k). Discrete actions use it only when `rounds` is set."""
    energy_step: Rate = 0.1
    """Energy, discrete actions: the share of a round's Q in the new energy, unless `rounds` is set."""

    behaviour_weight: NonNegative = 0.0
    """From a log: how firmly the policy is held to the logged actions. There it is 0.4, or 0.05 if discrete."""
    holdout: Annotated[float, Rule(lambda x: 0 <= x <= 0.9, "between 0 and 0.9")] = 0.2
    """From a log: the share of episodes kept out of training. Half of them score its progress."""

    eval_every: Whole = 10_000
    """Steps between evaluations; 0 for none."""
    eval_episodes: Whole = 5
    """Episodes in each periodic evaluation. With 0, no second environment is ever made."""
    eval_time_limit: Count | None = None
    """Cut evaluation episodes after this many steps."""
    log_every: Count = 1000
    """Steps between records of the learner's metrics."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Unless set: every 30 s, or less often if saving would cost over 1%."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, into the run folder."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the update runs. `auto` is JAX's default device."""

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            object.__setattr__(self, name, checked(name, getattr(self, name), kind))
        try:
            json.dumps(self.env_kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"env_kwargs cannot be saved ({error}). Give a function that makes the environment."
            ) from error
        if self.algo == "energy" and self.target.startswith("eq"):
            raise InputError(f"The paper prints {self.target} for SAC, TD3 and DDPG only. Choose another target.")
        if self.batch_size % self.window:
            raise InputError(
                f"batch_size ({self.batch_size}) must be a multiple of window ({self.window}): "
                f"try {math.ceil(self.batch_size / self.window) * self.window}."
            )

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], discrete: bool = False, from_log: bool = False, actions: int = 1
    ) -> "Config":
        """The user's options on top of those that their algorithm, preset, target and kind of data imply."""
        options = ({"algo": "energy"} if discrete else {}) | dict(options)
        for name in options.keys() - _KINDS.keys():
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, _KINDS)}")
        algo, preset = (checked(n, options.get(n, getattr(cls, n)), _KINDS[n]) for n in ("algo", "preset"))
        textbook = _TEXTBOOK | {"policy_delay": 2 if algo == "td3" else 1} if preset == "textbook" else {}
        implied = _ALGOS[algo] | _DATA[discrete, from_log] | textbook
        target = checked("target", options.get("target", implied.get("target", cls.target)), TargetName)
        # With more joints, an actor needs more random steps before it commits to a way of moving.
        warm_up = {"learning_starts": min(cls.learning_starts * actions, _LONGEST_WARM_UP)}
        pace = _STEADY if algo == "energy" or from_log else warm_up
        settings: dict[str, Any] = pace | implied | _TARGETS.get(target, {}) | options
        window = checked("window", settings.get("window", cls.window), Count)
        if "batch_size" not in options:
            settings["batch_size"] = math.ceil(settings.get("batch_size", cls.batch_size) / window) * window
        return cls(**settings)

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "Config":
        """The settings in a file of any format version."""
        entropy: Any = -1.0 if settings.get("preset") == "textbook" else -0.5
        return cls(**_ADDED_LATER | {"action_entropy": entropy} | dict(settings))

    def reloaded_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a new run that starts from a policy with these settings."""
        dropped = {"device", "tensorboard", "schedule"}
        if changes.get("target", self.target) != self.target:
            dropped |= {name for implied in _TARGETS.values() for name in implied} - {"reward_inputs"}
        return {name: value for name, value in vars(self).items() if name not in dropped} | dict(changes)

    def resumed_with(self, changes: Mapping[str, Any]) -> "Config":
        changed = Config.from_options(vars(self) | dict(changes))
        for name in changes.keys() - _CHANGEABLE_ON_RESUME:
            if getattr(changed, name) != getattr(self, name):
                raise InputError(f"A resumed run keeps its {name}. To change it, load the policy into a new run.")
        return changed


_KINDS: dict[str, Any] = {f.name: f.type for f in fields(Config)}
_CHANGEABLE_ON_RESUME = {"checkpoint_every", "device", "eval_episodes", "eval_time_limit", "tensorboard"}
_ADDED_LATER: dict[str, Any] = {"reward_decay": 0.0, "recency": 1.0, "reward_unit": 1.0, "policy_tau": 1.0}
"""Settings that older files lack, with the values at which their runs go on as they began."""

_LONGEST_WARM_UP = 5000
KINDS_OF_ACTIONS = (*((False, n + 1) for n in range(math.ceil(_LONGEST_WARM_UP / Config.learning_starts))), (True, 1))
"""Whether they are discrete, and their number: each case that implies other defaults."""
# The class's own values of these have been measured for SAC, TD3 and DDPG online only.
_STEADY: dict[str, Any] = {
    "learning_rate": 1e-3,
    "model_lr_scale": 0.3,
    "tau": 0.01,
    "recency": 1.0,
    "reward_unit": 1.0,
    "policy_tau": 1.0,
    "action_entropy": -0.5,
}
_ALGOS: dict[str, dict[str, Any]] = {
    "sac": {},
    "td3": {},
    "ddpg": {"n_critics": 1, "target_policy_noise": 0.0, "policy_delay": 1, "tau": 0.01},
    "energy": {},
}
# By whether actions are discrete and whether they come from a log. For discrete actions the lower of two
# critics is so pessimistic that the policy learns to stall. With no new data to correct them, normalised critics
# and the jitter of quick steps now and then lead a continuous policy off the log.
# The reward model's decay is on only where it has been measured.
_DATA: dict[tuple[bool, bool], dict[str, Any]] = {
    (False, False): {},
    (False, True): {
        "behaviour_weight": 0.4,
        "normalise_critic": False,
        "average_actor": True,
        "learning_rate": 3e-4,
        "batch_size": 256,
        "tau": 0.005,
        "reward_decay": 0.0,
    },
    (True, False): {"n_critics": 1, "learning_rate": 5e-4, "reward_decay": 0.0},
    (True, True): {"n_critics": 1, "behaviour_weight": 0.05, "reward_decay": 0.0},
}
_TEXTBOOK: dict[str, Any] = {
    "target": "td",
    "hidden": (256, 256),
    "batch_size": 256,
    "learning_rate": 3e-4,
    "model_lr_scale": 1.0,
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
    "exploration_noise": 0.1,
    "saturation_penalty": 0.0,
    "recency": 1.0,
    "reward_decay": 0.0,
}
# The draft's architecture: R̂(s, a), and three time scales with the models fastest and the actor slowest.
_DRAFT: dict[str, Any] = {"reward_inputs": "state-action", "model_lr_scale": 2.0, "actor_lr_scale": 0.5}
# A one-step target gains nothing from consecutive rows, so it gets independent ones.
_TARGETS: dict[str, dict[str, Any]] = {
    "dr-separate": _DRAFT,
    "peng": {"trace_lambda": 0.7},
    "reward-model": {"window": 1},
    "td": {"window": 1},
    "eq3.1": _DRAFT | {"window": 1},
    "eq3.2": _DRAFT | {"window": 1},
}
