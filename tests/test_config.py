import json
import math
import typing
from dataclasses import replace
from pathlib import Path

import pytest

import dropac
from dropac.config import Config
from dropac.settings import SETTINGS, TYPES, Settings, describe_settings

FIXTURES = Path(__file__).parent / "fixtures"


def online(discrete=False, **options):
    return Config.from_options(options, discrete)


def test_what_was_given_is_kept_beside_what_was_resolved():
    config = online(target="td", gamma=0.99, hidden=[8])
    assert config.given == {"target": "td", "gamma": 0.99, "hidden": (8,)} and config.window == 1
    assert Config.from_stored(json.loads(json.dumps(config.to_tree()))).given == config.given
    assert replace(config, gamma=0.5).given["gamma"] == 0.5


def test_infinities_are_stored_as_strict_json():
    config = online(ratio_cap=math.inf, env_kwargs={"range": [0.7, math.inf], "word": "inf"})
    restored = Config.from_stored(json.loads(json.dumps(config.to_tree(), allow_nan=False)))
    assert restored == config and restored.given == config.given


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"algo": "sac"}, {"actions": 6}),
        ({"algo": "td3", "preset": "textbook", "target": "dr", "window": 3}, {}),
        ({"algo": "energy", "eta": 0.5}, {"discrete": True}),
        ({"algo": "ddpg", "gamma": 0.9}, {"from_log": True}),
    ],
)
def test_what_was_given_is_inferred_for_an_older_file(options, kind):
    assert Config.from_stored(Config.from_options(options, **kind).values()).given == options


def test_a_setting_that_an_older_file_lacks_was_not_given():
    config = dropac.load(FIXTURES / "format-2").config
    assert config.reward_unit == 1 and "reward_unit" not in config.given and "hidden" in config.given


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"exploration_noise": 0.9}, "exploration_noise"),
        ({"algo": "td3", "initial_alpha": 1}, "initial_alpha"),
        ({"rounds": 8}, "rounds"),
        ({"target": "td", "trace_lambda": 0.5}, "trace_lambda"),
        ({"preset": "textbook", "eta": 0.5}, "eta"),
        ({"target": "peng", "ratio_power": 1}, "ratio_power"),
        ({"holdout": 0}, "holdout"),
        ({"behaviour_weight": 1}, "behaviour_weight"),
        ({"target_entropy": 0, "action_entropy": -1}, "action_entropy"),
        ({"average_actor": True, "policy_tau": 0.1}, "policy_tau"),
        ({"scale_rewards": False, "reward_unit": 2}, "reward_unit"),
        ({"algo": "energy", "energy_step": 0.5}, "energy_step"),
        ({"discrete": True, "kl_weight": 0.5}, "kl_weight"),
        ({"discrete": True, "rounds": 8, "target_entropy": 0.1}, "target_entropy"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused_by_name(options, name):
    with pytest.raises(dropac.DropacError, match=f"^{name} has no effect"):
        online(**options)


@pytest.mark.parametrize("algo", ["sac", "td3", "ddpg"])
@pytest.mark.parametrize("target", ["dr", "td"])
def test_the_settings_of_earlier_releases_suit_every_algorithm(algo, target):
    earlier = {"reward_unit": 1, "policy_tau": 1, "action_entropy": -0.5, "learning_starts": 2000, "reward_decay": 0}
    earlier |= {"recency": 1, "learning_rate": 1e-3, "model_lr_scale": 0.3, "tau": 0.01, "eta": 1}
    assert online(algo=algo, target=target, **earlier).tau == 0.01


def test_settings_that_may_yet_apply_are_accepted():
    assert Config.from_options({"rounds": 8, "holdout": 0}).rounds == 8
    assert Config.from_options({"n_envs": 2, "updates_per_step": 2}, False, from_log=True).n_envs == 2
    assert online(target="custom", ratio_power=1).ratio_power == 1


@pytest.mark.parametrize("options", [{"hidden": (100_000, 100_000)}, {"batch_size": 10**8}, {"n_envs": 10**6}])
def test_absurd_sizes_are_refused(options):
    with pytest.raises(dropac.DropacError, match=f"{next(iter(options))} of .* would not fit"):
        Config.from_options(options)


def test_sizes_that_together_exceed_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("dropac.resources.available_memory", lambda: 10**9)
    assert online(hidden=(2048, 2048)) and online(batch_size=2**16)
    with pytest.raises(dropac.DropacError, match=r"needs over 6\.6 GB"):
        online(hidden=(2048, 2048), batch_size=2**16)


def test_a_new_target_brings_its_defaults_to_a_loaded_policy():
    saved = online(target="dr-separate", model_lr_scale=3, device="cpu", schedule="linear:10")
    config = Config.from_options(saved.reloaded_with({"target": "reward-model"}), False)
    assert (config.window, config.actor_lr_scale, config.device, config.schedule) == (1, 1, "auto", None)
    assert config.reward_inputs == "state-action" and config.given == {"target": "reward-model", "model_lr_scale": 3}


def test_a_loaded_policy_keeps_the_defaults_of_its_own_run():
    saved = Config.from_options({"algo": "td3", "holdout": 0.1}, False, from_log=True)
    assert Config.from_options(saved.reloaded_with({"algo": "td3"}), False) == saved


@pytest.mark.parametrize(
    "changes", [{"preset": "textbook"}, {"hidden": [8]}, {"normalise_critic": False}, {"exploration_noise": 0.9}]
)
def test_load_refuses_what_cannot_take_effect(changes):
    with pytest.raises(dropac.DropacError, match=f"^{next(iter(changes))}"):
        online().reloaded_with(changes)


def test_resuming_changes_only_what_leaves_learning_alone():
    config = online(gamma=0.9)
    assert config.resumed_with({"device": "cpu", "algo": "sac"}).given == {"gamma": 0.9, "device": "cpu"}
    with pytest.raises(dropac.DropacError, match="keeps its gamma"):
        config.resumed_with({"gamma": 0.8})


def test_only_settings_read_at_compile_time_make_another_program():
    assert online().program_key() == online(seed=4, gamma=0.5, eta=1).program_key()
    assert len({online(**each).program_key() for each in ({}, {"window": 2}, {"target_entropy": -1})}) == 3


def test_the_typed_keywords_and_the_help_cover_every_setting():
    keywords = typing.get_type_hints(Settings)
    assert SETTINGS.keys() - keywords.keys() == {"algo", "seed", "target", "learning_rate", "target_entropy", "device"}
    declared = typing.get_type_hints(type("Declared", (), {"__annotations__": TYPES}))
    assert all(kind == declared[name] for name, kind in keywords.items() if not name.endswith("hidden"))
    assert all(f"    {name} (default" in describe_settings() for name in SETTINGS)
