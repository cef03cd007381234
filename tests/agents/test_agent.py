"""The Python agents: their keywords, seeds, callbacks and loading."""

import inspect
import json
import pydoc

import gymnasium as gym
import numpy as np
import optax
import pytest
from probes import TINY, Probe, same_weights, stored_rows

import dropac
from dropac.agents import keywords
from dropac.settings import SETTINGS


def test_the_lines_of_a_stable_baselines3_user(tmp_path, capsys):
    options = {"learning_rate": 3e-4, "train_freq": 1, "ent_coef": "auto", "target_entropy": "auto", "seed": None}
    options |= {"policy_kwargs": {"net_arch": [16, 16]}, "batch_size": 16, "learning_starts": 50}
    model = dropac.SAC("MlpPolicy", gym.make("Pendulum-v1"), tensorboard_log=tmp_path / "tb", **options)
    model.learn(total_timesteps=400, log_interval=4, progress_bar=True)
    assert "400 of 400" in capsys.readouterr().err and list(tmp_path.glob("tb/SAC_1/events*"))
    model.save(tmp_path / "sac_pendulum")
    loaded = dropac.SAC.load(tmp_path / "sac_pendulum", env=gym.make("Pendulum-v1"))
    assert loaded.config.hidden == (16, 16) and same_weights(model, loaded)
    assert np.array_equal(loaded.predict(np.ones(3))[0], model.predict(np.ones(3))[0])
    assert not same_weights(model, loaded.learn(100))
    assert not np.allclose(stored_rows(loaded).log_mu, -np.log(2))
    with pytest.raises(dropac.DropacError, match=r"Use SAC\.load"):
        dropac.TD3.load(tmp_path / "sac_pendulum")
    assert dropac.SAC.load(tmp_path / "sac_pendulum.zip", target="peng").config.trace_lambda == 0.7
    with pytest.raises(dropac.DropacError, match="change the saved networks"):
        dropac.SAC.load(tmp_path / "sac_pendulum", env="Pendulum-v1", hidden=[8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_freq": (4, "episode")}, "updates_per_step"),
        ({"gradient_steps": 8, "updates_per_step": 2}, "Give only one"),
        ({"action_noise": object()}, "for TD3 and DDPG"),
        ({"use_sde": True}, "target_entropy"),
        ({"exploration_fraction": 0.1}, "target_entropy"),
        ({"checkpoint_every": 100}, "Give out="),
        ({"exploration_noise": 0.5}, "no effect"),
        ({"ent_coef": 0.2}, "initial_alpha"),
        ({"policy_kwargs": {"activation_fn": max}}, "hidden"),
        ({"learning_rate": lambda step: 1e-3 * 0.99**step}, "Optax"),
        ({"learning_rate": lambda progress: -1}, "learning_rate must be 0 or more"),
        ({"tensorboard_log": True}, "tensorboard_log must be the path"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"policy": "CnnPolicy"}, "no images"),
        ({"hidden": 64}, "hidden must be a list"),
        ({"seed": 1.5}, "seed must be a whole number"),
    ],
)
def test_other_keywords_are_refused_with_our_name(options, message):
    with pytest.raises(dropac.DropacError, match=message):
        dropac.SAC("Pendulum-v1", **options)


def test_a_negative_step_count_is_refused():
    with pytest.raises(dropac.DropacError, match="total_timesteps must be 0 or more"):
        dropac.SAC("Pendulum-v1").learn(-1)


def test_callbacks_of_each_kind_run_and_can_stop_training():
    calls = []

    class EveryStep:
        def init_callback(self, model):
            self.model = model

        def on_training_start(self, variables, _):
            calls.append(variables["total_timesteps"])

        def update_locals(self, variables):
            self.locals = variables

        def on_step(self):
            self.model.logger.record("mine", self.model.num_timesteps)
            calls.extend(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
            return self.model.num_timesteps < 12

        def on_training_end(self):
            calls.append("end")

    agent, records = dropac.SAC(Probe(), **TINY), []
    assert agent.learn(100, callback=[EveryStep(), records.append]).num_timesteps == 12
    assert calls == [100, 5, 5, "end"] and records[-1] == {"kind": "callback", "step": 12, "mine": 12}
    assert agent.learn(100, lambda record: record["step"] < 20, reset_num_timesteps=False).num_timesteps == 20
    assert agent.learn(100, callback=lambda variables, _: not variables["dones"][0]).num_timesteps == 25


def test_a_run_that_ends_before_its_first_update_says_when_that_comes(recwarn):
    agent = dropac.SAC("Pendulum-v1", updates_per_step=0.5, **TINY)
    before = agent.learn(113).policy.actor[0].weight
    assert "Nothing is learned until step 114" in str(recwarn.pop(UserWarning).message)
    assert not np.array_equal(before, agent.learn(1).policy.actor[0].weight)
    assert not any("Nothing is learned" in str(each.message) for each in recwarn)


@pytest.mark.parametrize("options", [{"learning_rate": optax.linear_schedule(1e-3, 0, 64)}, {"schedule": "linear:64"}])
def test_a_schedule_that_reaches_zero_ends_learning(options):
    agent = dropac.SAC("Pendulum-v1", policy_tau=1, **TINY, **options)
    with pytest.warns(UserWarning, match="learning rate to 0"):
        weights = [agent.learn(steps).policy.actor[0].weight for steps in (0, 120, 100)]
    assert not np.array_equal(weights[0], weights[1]) and np.array_equal(weights[1], weights[2])


def test_a_target_of_ones_own(tmp_path):
    twice = dropac.targets.CriticTarget(lambda terms, config: dropac.targets.Regression(2 * terms.reward), "none")
    agent = dropac.SAC(Probe(), target=twice, out=tmp_path, **TINY | {"learning_rate": 0.01}).learn(600)
    assert agent.q_value(np.zeros(3), [0.0]) == pytest.approx(2, abs=0.1)
    assert dropac.load(tmp_path).config.target == "custom"
    with pytest.raises(dropac.DropacError, match="target="):
        dropac.resume(tmp_path, env=Probe())


def test_an_agent_with_no_seed_draws_one_and_records_it(real_draw_seed, monkeypatch, tmp_path):
    monkeypatch.setattr(keywords, "draw_seed", real_draw_seed)
    drawn = dropac.SAC("Pendulum-v1", out=tmp_path, **TINY).learn(90)
    seed = drawn.config.seed
    assert dropac.load(tmp_path / f"seed-{seed}").config.seed == dropac.resume(tmp_path).config.seed == seed
    repeated = dropac.SAC("Pendulum-v1", seed=seed, **TINY).learn(90)
    assert same_weights(drawn, repeated)
    assert dropac.SAC("Pendulum-v1", **TINY).config.seed != seed
    assert dropac.SAC.load(tmp_path, "Pendulum-v1").config.seed != seed
    assert dropac.SAC.load(repeated.save(tmp_path / "seeded"), "Pendulum-v1").config.seed == seed


def test_a_loaded_agent_samples_afresh_unless_it_is_given_a_seed(tmp_path):
    path = dropac.SAC("Pendulum-v1", seed=1, **TINY).save(tmp_path / "policy")

    def samples(**options):
        agents = [dropac.SAC.load(path, "Pendulum-v1", **options) for _ in range(2)]
        return {agent.predict(np.ones(3), deterministic=False)[0].item() for agent in agents}

    assert (len(samples()), len(samples(seed=5))) == (2, 1)


def test_a_keyword_given_after_construction_takes_effect_or_is_refused(tmp_path):
    agent = dropac.SAC(Probe(), out=tmp_path, **TINY).learn(5)
    loaded = dropac.SAC.load(tmp_path, custom_objects={"gamma": 0.5}, noise="sign-flip:1")
    loaded.set_env(Probe())
    assert loaded.gamma == 0.5 and set(stored_rows(loaded.learn(5)).reward) == {-1}
    refusals = {
        "change the saved networks": lambda: dropac.SAC.load(tmp_path, preset="textbook"),
        "entropy weight that it has learned": lambda: dropac.SAC.load(tmp_path, initial_alpha=0.7),
        "warmup_policy has no effect": lambda: dropac.SAC.load(tmp_path, warmup_policy=abs),
        "stays in its folder": lambda: dropac.resume(tmp_path, out=tmp_path / "other"),
        "keeps its updates_per_step": lambda: dropac.resume(tmp_path, gradient_steps=2),
        "how to read the log": lambda: dropac.SAC.from_log("log.csv", one_step=True),
        "log_interval must be": lambda: agent.learn(5, log_interval=0),
        "A callback is": lambda: agent.learn(5, callback="print"),
        "load it with learning_rate=": lambda: setattr(agent, "learning_rate", 0.1),
    }
    for message, attempt in refusals.items():
        with pytest.raises(dropac.DropacError, match=message):
            attempt()


def test_a_loaded_agent_remembers_the_arguments_of_an_id_that_is_named_again(tmp_path):
    path = dropac.SAC("probes:Probe", env_kwargs={"length": 7}, **TINY).save(tmp_path / "policy")
    assert dropac.SAC.load(path, "probes:Probe").evaluate(1)["lengths"] == [7]
    assert dropac.SAC.load(path, "probes:Probe", env_kwargs={}).evaluate(1)["lengths"] == [5]
    assert dropac.SAC.load(path, "probes:counting").evaluate(1)["lengths"] == [5]


def test_editors_know_every_keyword_and_help_describes_it():
    known = keywords.Keywords.__optional_keys__
    assert known >= SETTINGS.keys() - {"algo"}
    text = pydoc.render_doc(dropac.TD3, renderer=pydoc.plaintext)
    assert [name for name in known if name not in text] == []
    agent = dropac.TD3
    for function in (agent.from_log, agent.load, agent.learn, agent.evaluate, agent.predict, dropac.resume):
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        assert [name for name in arguments if name not in function.__doc__.partition("Args:")[2]] == []


def test_outcomes_stand_beside_the_score(tmp_path):
    class EveryOther(Probe):
        """Every second episode succeeds at its first step. The others say nothing, and reach their limit."""

        def step(self, action):
            observation, reward, _, truncated, _ = super().step(action)
            succeeds = self.resets % 2 == 0
            return observation, reward, succeeds, truncated, {"success": 1.0} if succeeds else {}

    records = []
    agent = dropac.SAC(EveryOther, out=tmp_path, eval_every=120, **TINY).learn(120, records.append)
    assert [(each["ended_early"], each["success"]) for each in records[:2]] == [(False, None), (True, True)]
    summary = json.loads((tmp_path / "seed-0/summary.json").read_text())
    for figures, prefix in ((agent.evaluate(4), ""), (summary, ""), (summary, "training_")):
        assert [figures[prefix + name] for name in ("success_rate", "mean_length", "ended_early_rate")] == [0.5, 3, 0.5]
    assert dropac.SAC(Probe, **TINY).evaluate(1)["success_rate"] is None
