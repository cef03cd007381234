"""Turns a constructor's keywords, Stable-Baselines3's among them, into settings and code."""

from typing import Any

from dropac.errors import InputError
from dropac.learner.targets import CriticTarget
from dropac.runs.run import UserObjects

# For each of Stable-Baselines3's keywords that we lack: the values that mean what we do anyway, and our way.
_FOREIGN: dict[str, tuple[tuple[Any, ...], str]] = {
    "train_freq": ((1, (1, "step")), "Use updates_per_step, which is gradient_steps / train_freq."),
    "gradient_steps": ((1, -1), "Use updates_per_step, which is gradient_steps / train_freq."),
    "action_noise": ((None,), "Use exploration_noise, a standard deviation for actions in [-1, 1]."),
    "ent_coef": (("auto",), "The entropy weight is always tuned: use initial_alpha and target_entropy."),
    "n_steps": ((1,), "Use window, with the target 'dr' or 'peng'."),
    "target_update_interval": ((1,), "Use tau and policy_delay."),
    "replay_buffer_class": ((None,), "dropac has one buffer: use buffer_size."),
    "replay_buffer_kwargs": ((None, {}), "dropac has one buffer: use buffer_size."),
    "optimize_memory_usage": ((False,), "Use buffer_size."),
    "use_sde": ((False,), "dropac has no state-dependent exploration: use target_entropy."),
    "sde_sample_freq": ((-1,), "dropac has no state-dependent exploration: use target_entropy."),
    "use_sde_at_warmup": ((False,), "Use warmup_policy."),
    "stats_window_size": ((100,), "Every episode is recorded: use out= or a callback."),
    "custom_objects": ((None, {}), "Pass the settings to change as keywords."),
}
_POLICY_KEYWORDS = {"net_arch": "hidden", "n_critics": "n_critics"}
_POLICY_NAMES = ("MlpPolicy", "MultiInputPolicy")


def environment_among(positional: tuple[Any, ...], policy: Any, env: Any) -> Any:
    """The environment in `SAC(env)`, `SAC("MlpPolicy", env)` or their keyword forms."""
    arguments = [argument for argument in (policy, *positional, env) if argument is not None]
    name = getattr(arguments[0], "__name__", arguments[0]) if arguments else None
    if isinstance(name, str) and name.endswith("Policy"):
        if name not in (*_POLICY_NAMES, "SACPolicy", "TD3Policy"):
            raise InputError(f"{name} is not supported: dropac has {' and '.join(_POLICY_NAMES)}, and no images.")
        arguments = arguments[1:]
    if len(arguments) != 1:
        raise InputError("Give one environment (an id, an instance or a function), and settings as keywords.")
    return arguments[0]


def settings_and_code(keywords: dict[str, Any], env: Any) -> tuple[dict[str, Any], UserObjects]:
    settings = _without_foreign(keywords)
    target = settings["target"] if isinstance(settings.get("target"), CriticTarget) else None
    if target is not None:
        settings["target"] = "custom"
    schedule = settings.pop("learning_rate") if callable(settings.get("learning_rate")) else None
    if schedule is not None:
        # Stable-Baselines3's schedules look the same, but their argument falls from 1 to 0.
        if not getattr(schedule, "__module__", "").startswith("optax"):
            raise InputError(
                "A learning-rate schedule must come from Optax, and counts updates: for example "
                "optax.linear_schedule(1e-3, 0, 100_000). Wrap your own in optax.join_schedules([f], [])."
            )
        settings["schedule"] = "custom"
    warmup_policy = settings.pop("warmup_policy", None)
    if warmup_policy is not None and not callable(warmup_policy):
        raise InputError("warmup_policy must be a function from one observation to one action.")
    return settings, UserObjects(env, settings.pop("eval_env", None), target, schedule, warmup_policy)


def _without_foreign(keywords: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in keywords.items() if name not in _FOREIGN}
    for name in keywords.keys() & _FOREIGN.keys():
        harmless, ours = _FOREIGN[name]
        if keywords[name] not in harmless:
            raise InputError(f"Stable-Baselines3's {name}={keywords[name]!r} does not apply. {ours}")
    for name, value in (settings.pop("policy_kwargs", None) or {}).items():
        if isinstance(value, dict) and value.get("pi") == value.get("qf"):
            value = value.get("pi")
        if name not in _POLICY_KEYWORDS or isinstance(value, dict):
            raise InputError(
                f"policy_kwargs[{name!r}] does not apply. Use hidden, which sizes both the actor and the critics."
            )
        settings[_POLICY_KEYWORDS[name]] = value
    for name, unset in (("seed", None), ("target_entropy", "auto")):
        if name in settings and settings[name] == unset:
            del settings[name]
    return settings
