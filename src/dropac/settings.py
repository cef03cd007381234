"""Every setting of a run, in groups: its type, default, meaning, where it applies and how the update reads it.

Flags, TOML keys, Python keywords and `config.json` all come from here. To add a setting, add a field to a group and a
key to `Settings`. `dropac.config` holds the defaults that depend on the algorithm, preset, target or data.
"""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, dataclass_transform

from dropac.checks import Cap, Count, Finite, Fraction, NonNegative, Positive, Rate, Rule, Whole

Algo = Literal["sac", "td3", "ddpg", "energy"]
TargetName = Literal["dr", "dr-separate", "peng", "reward-model", "td", "eq3.1", "eq3.2", "custom"]
Preset = Literal["default", "textbook"]
Device = Literal["auto", "cpu", "cuda"]
UpdateUse = Literal["traced", "static", "unread"]
Value = TypeVar("Value")


class Scope(NamedTuple):
    """Where a setting has an effect."""

    words: str
    holds: Callable[[Mapping[str, Any]], bool]
    """Takes the run's settings, together with `discrete` and `from_log`."""


@dataclass(frozen=True)
class Setting:
    """What is known about a setting besides its type and default."""

    help: str
    update: UpdateUse = "unread"
    """Whether the compiled update can take it as an array, needs it at compile time, or never reads it."""
    only: Sequence[Scope] = ()
    """It applies where all of these hold."""
    change_on: Literal["resume", "load", "never"] = "load"
    """A resumed run may change it; or only a new run from a saved policy may; or the saved weights depend on it."""
    inherited: bool = True
    """Whether a new run from a saved policy keeps it."""
    limit: int | None = None
    """A larger value is taken for a mistake, because it would exhaust the memory."""

    @property
    def description(self) -> str:
        return f"{self.help} Only {', '.join(scope.words for scope in self.only)}." if self.only else self.help


def _setting(default: Value, help: str, update: UpdateUse = "unread", **details: Any) -> Value:
    return field(default=default, metadata={"setting": Setting(help, update, **details)})


@dataclass_transform(kw_only_default=True, frozen_default=True)
def _group(cls: type[Value]) -> type[Value]:
    """Only `Config`, which inherits every group, is instantiated. Leaving out the methods shortens start-up."""
    return dataclass(cls, frozen=True, kw_only=True, init=False, repr=False, eq=False)


def _for_algos(*algos: Algo) -> Scope:
    return Scope(f"for algo {' or '.join(algos)}", lambda run: run["algo"] in algos)


def _for_targets(*targets: TargetName) -> Scope:
    # The user's own target may read any setting.
    return Scope(f"for target {' or '.join(targets)}", lambda run: run["target"] in (*targets, "custom"))


def _without(name: str) -> Scope:
    return Scope(f"without {name}", lambda run: run[name] is None or run[name] is False)


_CONTINUOUS = Scope("with continuous actions", lambda run: not run["discrete"])
_DISCRETE = Scope("with discrete actions", lambda run: run["discrete"])
_FROM_LOG = Scope("when learning from a log", lambda run: run["from_log"])
_NO_LOG = Scope("for a run that does not start from a log", lambda run: not run["from_log"])
_SCALED = Scope("with scale_rewards", lambda run: run["scale_rewards"])
_HAS_MODELS = Scope("for a target other than td", lambda run: run["target"] != "td")
_DENOISES = _for_targets("dr", "dr-separate", "peng", "reward-model")
_HAS_KL = Scope("with continuous actions or with rounds", lambda run: not run["discrete"] or bool(run["rounds"]))
_HAS_ALPHA = (
    _for_algos("sac", "energy"),
    Scope("with continuous actions or without rounds", lambda run: not (run["discrete"] and run["rounds"])),
)
_DETERMINISTIC = (_for_algos("td3", "ddpg"),)
_ENERGY = _for_algos("energy")


@_group
class Main:
    """The main choices."""

    algo: Algo = _setting(
        "sac", "The base algorithm. On the command line, discrete actions choose energy.", "static", change_on="never"
    )
    target: TargetName = _setting("dr", "What the critic regresses on. custom is your own, given in Python.", "static")
    preset: Preset = _setting("default", "textbook is the plain algorithm: 2x256 units, batch 256, and the target td.")
    seed: Whole = _setting(0, "Seeds every random stream of the run.")
    noise: str | None = _setting(None, "Corrupts rewards on purpose, as KIND:LEVEL, such as gaussian:3.")
    gamma: Fraction = _setting(0.99, "The discount. SAC, TD3 and DDPG have 0.995 from a log.", "traced")


@_group
class Environment:
    """How environments are made."""

    env_kwargs: dict[str, Any] = field(
        default_factory=dict, metadata={"setting": Setting("Arguments for the environment's constructor.")}
    )
    n_envs: Count = _setting(1, "Copies of the environment that feed the learner.", limit=10_000)


@_group
class Plant:
    """For partial sensors, delay, goals and hardware."""

    history: Count = _setting(
        1,
        "The policy reads this many of the last observations, and its own actions.",
        "static",
        change_on="never",
        limit=256,
    )
    action_delay: Whole = _setting(
        0, "Actions are known to take effect this many steps late.", "static", change_on="never", limit=256
    )
    smoothness: NonNegative = _setting(
        0.0,
        "How much the policy avoids changing its action. At 1, a change of half its range costs a typical reward.",
        "static",
        change_on="never",
    )
    hindsight: bool | None = _setting(
        None, "Relabel goals with what was achieved. Unless set, it is on where the environment has a goal interface."
    )
    update_between_episodes: bool = _setting(
        False, "Update, evaluate and save only between episodes, so that no step waits.", change_on="resume"
    )


@_group
class Training:
    """The pace of learning. The defaults shown here and below are those of SAC with dr, in an environment."""

    batch_size: Count = _setting(128, "Rows in a minibatch: a multiple of the window.", "static", limit=2**18)
    learning_rate: Positive = _setting(2e-3, "The critic's learning rate.", "traced")
    schedule: str | None = _setting(
        None, "Decays every learning rate to zero: linear:UPDATES or cosine:UPDATES.", "static", inherited=False
    )
    actor_lr_scale: Positive = _setting(1.0, "The actor's learning rate, as a multiple of the critic's.", "traced")
    tau: Rate = _setting(0.02, "Polyak rate of the target networks, applied at each actor update.", "traced")
    policy_delay: Count = _setting(2, "Critic updates for each actor update.", "static", limit=2**12)
    updates_per_step: Positive = _setting(1.0, "Critic updates for each transition from an environment.")
    learning_starts: Whole = _setting(
        2000,
        "Environment steps before the first update. SAC, TD3 and DDPG multiply the default by the number of action "
        "dimensions, up to 5,000.",
    )
    buffer_size: Count = _setting(1_000_000, "Transitions from environments that the replay buffer holds.")
    recency: Positive = _setting(
        2.0, "How much replay favours new rows: a sampled row's age is the buffer's times u^recency. 1 is uniform."
    )


@_group
class Network:
    """The actor and the critics."""

    hidden: tuple[Count, ...] = _setting(
        (128, 128), "Units in each hidden layer of the actor and the critics.", "static", change_on="never", limit=2**14
    )
    n_critics: Count = _setting(
        2, "Critics whose minimum is taken: 1 for DDPG and discrete actions.", "static", change_on="never", limit=2**8
    )
    normalise_critic: bool = _setting(True, "RMS-normalise the critics' hidden layers.", "static", change_on="never")
    normalise_observations: bool = _setting(
        True, "Standardise observations by their running mean and standard deviation.", change_on="never"
    )
    average_actor: bool = _setting(
        False,
        "Act with the actor's Polyak average, which is steadier. On from a log, except for SAC.",
        "static",
        only=[_CONTINUOUS],
    )
    policy_tau: Rate = _setting(
        0.004,
        "The actor explores, and its Polyak average at this rate is saved, scored and predicts. 1 is the actor itself.",
        "static",
        only=[_for_algos("sac"), _without("average_actor")],
    )
    scale_rewards: bool = _setting(True, "Divide rewards by their running root mean square, times reward_unit.")
    reward_unit: Positive = _setting(4.0, "Keeps values in a range that the critic learns quickly.", only=[_SCALED])


@_group
class Trace:
    """The multi-step return, whose trace coefficient is c = λ·min(c_max, ρ)^p."""

    window: Count = _setting(4, "Consecutive steps in a window, and so the longest trace.", "static", limit=2**18)
    trace_lambda: Fraction = _setting(1.0, "λ.", "traced", only=[_for_targets("dr", "dr-separate", "peng")])
    ratio_power: Fraction = _setting(
        0.25, "p. 1 is Retrace; less gives longer traces.", "traced", only=[_for_targets("dr", "dr-separate")]
    )
    ratio_cap: Cap = _setting(1.0, "c_max. inf is no cap.", "static", only=[_for_targets("dr", "dr-separate", "eq3.2")])


@_group
class RewardModel:
    """The model that removes noise from rewards."""

    late_rewards: bool = _setting(
        False,
        "A reward is the total earned since the last one that was paid. 0, or an empty cell, means that none was paid.",
        "static",
        only=[_DENOISES],
    )
    eta: Fraction | None = _setting(
        None,
        "Share of the reward model's residual that is kept: 1 is the raw reward. It adapts unless set.",
        only=[_DENOISES],
    )
    reward_inputs: Literal["transition", "state-action"] = _setting(
        "transition", "What the reward model reads: (s, a, s') or (s, a).", "static", only=[_HAS_MODELS]
    )
    reward_hidden: tuple[Count, ...] = _setting(
        (64, 64),
        "Units in each hidden layer, also of a model that diagnose fits.",
        "static",
        limit=2**14,
    )
    reward_decay: NonNegative = _setting(
        2.0,
        "Weight decay, which keeps the model from learning the noise. 0 for discrete actions.",
        only=[_HAS_MODELS],
    )
    reward_pruning: bool = _setting(
        True,
        "With more than 64 observation features, the model drops those that rewards do not follow.",
        "static",
        only=[_HAS_MODELS, _CONTINUOUS],
    )
    model_batch: Literal["separate", "shared"] = _setting(
        "separate",
        "Whether models train on their own minibatch or on the critic's.",
        "static",
        only=[_HAS_MODELS, _without("late_rewards")],
    )
    model_lr_scale: Positive = _setting(
        0.15, "The models' learning rate, as a multiple of the critic's.", "traced", only=[_HAS_MODELS]
    )


@_group
class Exploration:
    """Entropy for stochastic policies, and noise for deterministic ones."""

    reward_search: bool = _setting(
        True, "While rewards depend on the action alone, hold random actions for many steps, to reach far states."
    )
    target_entropy: Finite | None = _setting(
        None,
        "The entropy to hold. Unless set, action_entropy for each action dimension, or for discrete actions half the "
        "log of their number, counting at most 4.",
        "traced",
        only=_HAS_ALPHA,
    )
    action_entropy: Finite = _setting(
        0.0,
        "The entropy to hold for each action dimension, on actions in [-1, 1].",
        "traced",
        only=[_for_algos("sac", "energy"), _CONTINUOUS, _without("target_entropy")],
    )
    initial_alpha: Positive = _setting(0.1, "The entropy weight at the start.", only=_HAS_ALPHA)
    effort_penalty: bool = _setting(
        False,
        "If the warm-up's rewards favour the middle of the actions' range, pull towards it while the critics disagree. "
        "On with more than six action dimensions.",
        "static",
        only=[_for_algos("sac"), Scope("with several critics", lambda run: run["n_critics"] > 1), _NO_LOG],
    )
    exploration_noise: Positive = _setting(
        0.2, "Standard deviation of the exploration noise, for actions in [-1, 1].", "traced", only=_DETERMINISTIC
    )
    target_policy_noise: NonNegative = _setting(
        0.2, "Standard deviation of the noise that smooths the next value. 0 for DDPG.", "traced", only=_DETERMINISTIC
    )
    target_noise_clip: NonNegative = _setting(0.5, "The bound on target_policy_noise.", "traced", only=_DETERMINISTIC)
    saturation_penalty: NonNegative = _setting(
        1e-3, "Weight of the penalty that keeps the actor's tanh from saturating.", "traced", only=_DETERMINISTIC
    )


@_group
class Energy:
    """The KL-regularised energy policy."""

    round_length: Count = _setting(16, "Actor updates in a round, while π_k is frozen.", "static", only=[_ENERGY])
    rounds: Count | None = _setting(
        None, "K. If set, β_k and τ_k follow the paper's schedules for that many rounds.", "static", only=[_ENERGY]
    )
    kl_weight: Positive = _setting(0.1, "β, the weight of KL(π ‖ π_k).", "traced", only=[_ENERGY, _HAS_KL])
    energy_step: Rate = _setting(
        0.1, "The share of a round's Q in the new energy.", "traced", only=[_ENERGY, _DISCRETE, _without("rounds")]
    )


@_group
class Offline:
    """Learning from a log."""

    behaviour_weight: NonNegative | None = _setting(
        None,
        "A weight that holds the policy to the logged actions. Unless set, the log decides; for discrete ones, 0.05.",
        "static",
        only=[_FROM_LOG],
    )
    holdout: Annotated[float, Rule(lambda x: 0 <= x <= 0.9, "between 0 and 0.9")] = _setting(
        0.2, "The share of episodes kept out of training. Half of them score its progress.", only=[_FROM_LOG]
    )


@_group
class Running:
    """Evaluation, records and the device. None of these changes what is learned."""

    eval_every: Whole = _setting(10_000, "Steps between evaluations; 0 for none.")
    eval_episodes: Whole = _setting(
        5, "Episodes in each periodic evaluation. With 0, no second environment is made.", change_on="resume"
    )
    eval_time_limit: Count | None = _setting(
        None, "Cuts evaluation episodes after this many steps.", change_on="resume"
    )
    log_every: Count = _setting(1000, "Steps between records of the learner's metrics.")
    checkpoint_every: Count | None = _setting(
        None,
        "Steps between checkpoints. Unless set: every 30 s, or less often if that costs over 1%.",
        change_on="resume",
    )
    tensorboard: bool = _setting(
        False, "Also write the metrics for TensorBoard, into the run folder.", change_on="resume", inherited=False
    )
    device: Device = _setting(
        "auto", "Where the update runs. auto is JAX's default device.", change_on="resume", inherited=False
    )


GROUPS: tuple[type, ...] = (
    Main,
    Environment,
    Plant,
    Training,
    Network,
    Trace,
    RewardModel,
    Exploration,
    Energy,
    Offline,
    Running,
)
SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for group in GROUPS for each in fields(group)}
TYPES: dict[str, Any] = {each.name: each.type for group in GROUPS for each in fields(group)}


class Settings(TypedDict, total=False):
    """The settings as an agent's keywords, for editors and type checkers.

    It lacks `algo`, which the agent's class chooses, and `seed`, `target`, `learning_rate`, `target_entropy` and
    `device`, for which agents take more kinds of value than a file can hold.
    """

    preset: Preset
    noise: str | None
    gamma: float
    env_kwargs: dict[str, Any]
    n_envs: int
    history: int
    action_delay: int
    smoothness: float
    hindsight: bool | None
    update_between_episodes: bool
    batch_size: int
    schedule: str | None
    actor_lr_scale: float
    tau: float
    policy_delay: int
    updates_per_step: float
    learning_starts: int
    buffer_size: int
    recency: float
    hidden: Sequence[int]
    n_critics: int
    normalise_critic: bool
    normalise_observations: bool
    average_actor: bool
    policy_tau: float
    scale_rewards: bool
    reward_unit: float
    window: int
    trace_lambda: float
    ratio_power: float
    ratio_cap: float
    late_rewards: bool
    eta: float | None
    reward_inputs: Literal["transition", "state-action"]
    reward_hidden: Sequence[int]
    reward_decay: float
    reward_pruning: bool
    model_batch: Literal["separate", "shared"]
    model_lr_scale: float
    reward_search: bool
    action_entropy: float
    initial_alpha: float
    effort_penalty: bool
    exploration_noise: float
    target_policy_noise: float
    target_noise_clip: float
    saturation_penalty: float
    round_length: int
    rounds: int | None
    kl_weight: float
    energy_step: float
    behaviour_weight: float | None
    holdout: float
    eval_every: int
    eval_episodes: int
    eval_time_limit: int | None
    log_every: int
    checkpoint_every: int | None
    tensorboard: bool


def defaults() -> dict[str, Any]:
    """Returns the default of every setting, for SAC with `dr` in an environment."""
    return {each.name: each.default for group in GROUPS for each in fields(group)} | {"env_kwargs": {}}


def describe_settings() -> str:
    """Returns each setting with its default and meaning, by group, as text for a docstring."""
    values = defaults()
    lines = []
    for group in GROUPS:
        lines += ["", group.__doc__ or ""]
        for each in fields(group):
            entry = f"{each.name} (default {values[each.name]!r}): {SETTINGS[each.name].description}"
            lines += textwrap.wrap(entry, 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)
