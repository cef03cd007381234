import gc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import TINY, Probe, breaking, counting, stored_rows

import dropac
from dropac.learner.engine import LocalEngine


def test_a_time_limit_is_no_ending_and_keeps_the_true_next_observation():
    cut, ended = (stored_rows(dropac.SAC(counting(3, ends), **TINY).learn(7)) for ends in (False, True))
    assert cut.next_observation[:, 1].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert cut.continues.tolist() == ended.continues.tolist() == [1, 1, 0, 1, 1, 0, 0]
    assert not cut.terminated.any() and ended.terminated.tolist() == [0, 0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_gives_the_transitions_of_plain_ones(mode):
    makers = [lambda: counting(3, True), lambda: counting(4, False)]
    rows = stored_rows(dropac.SAC(SyncVectorEnv(makers, autoreset_mode=mode), **TINY).learn(40))
    _, second = np.flatnonzero(rows.reward == 1)
    for make, stream in zip(makers, (slice(0, second), slice(second, None)), strict=True):
        plain = stored_rows(dropac.SAC(make(), **TINY).learn(len(rows.reward[stream])))
        for field in ("observation", "next_observation", "reward", "terminated", "continues"):
            assert np.array_equal(getattr(rows, field)[stream], getattr(plain, field)), field


@pytest.mark.parametrize("mode", AutoresetMode)
def test_clean_rewards_pass_through_a_vector_environment(mode):
    env, records = SyncVectorEnv([lambda: dropac.noise.SignFlip(Probe(), 1)] * 2, autoreset_mode=mode), []
    dropac.SAC(env, **TINY).learn(20, callback=records.append)
    assert {(record["observed_return"], record["clean_return"]) for record in records} == {(-5, 5)}


def test_several_environments_keep_the_updates_a_transition():
    updates = []
    for count in (1, 4):
        records = []
        dropac.SAC("Pendulum-v1", n_envs=count, log_every=400, **TINY).learn(400, callback=records.append)
        updates.append(records[-1]["updates"])
    assert updates == [320, 320]


def test_an_environment_may_reuse_and_edit_arrays():
    shared = np.zeros(3, np.float32)

    def observe(env):
        shared[:] = env.steps, env.age, env.resets
        return shared

    def spoil(env):
        env.action[:] = 9
        return 0.0

    rows = stored_rows(dropac.SAC(Probe(spoil, observe), **TINY).learn(90))
    plain = stored_rows(dropac.SAC(counting(), **TINY).learn(90))
    assert np.array_equal(rows.next_observation, plain.next_observation)
    assert np.array_equal(rows.observation, plain.observation)
    assert np.array_equal(rows.action[:80], plain.action[:80])


def test_a_reward_of_one_element_is_its_number():
    assert stored_rows(dropac.SAC(Probe(lambda env: np.array([2])), **TINY).learn(2)).reward.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Probe(lambda env: np.ones(2)), r"reward must be one number.*\(2,\)"),
        (Probe(lambda env: None), "reward must be one number"),
        (Probe(lambda env: np.inf if env.steps == 9 else 0.0), "step 9, the reward is inf"),
        (breaking(137), r"step 137, observation\[2\] is nan"),
        (Probe(observe=lambda env: np.full(3, np.nan)), r"reset before training step 1, observation\[0\]"),
        (Probe(observe=lambda env: np.zeros(4)), r"shape \(4,\)"),
        (Probe(action_space=spaces.Box(-np.inf, np.inf, (1,))), "infinite bounds.*finite"),
        (Probe(action_space=spaces.Text(2)), "action space.*not supported"),
        (Probe(action_space=spaces.MultiBinary(200)), "more than 10,000 combinations"),
        (Probe(action_space=spaces.Discrete(2)), "EnergyAC"),
        (Probe(observation_space=spaces.Box(0, 255, (8, 8, 3), np.uint8)), "Image"),
        (Probe(observation_space=spaces.Dict(camera=spaces.Box(0, 1, (3, 64, 64)))), "Image"),
        (Probe(observation_space=spaces.Text(5)), "observation space.*not supported"),
        (42, "Expected a Gymnasium id"),
    ],
)
def test_faults_name_their_cause(env, message):
    with pytest.raises(dropac.DropacError, match=message):
        dropac.SAC(env, **TINY).learn(200)


def test_divergence_stops_the_run_and_spares_the_checkpoint_and_the_environment(tmp_path):
    def runaway(terms, config):
        return dropac.targets.Regression(1 + 3 * terms.next_value)

    target, env = dropac.targets.CriticTarget(runaway, "none"), Probe()
    options = TINY | {"normalise_critic": False, "learning_rate": 0.05, "tau": 1.0}
    agent = dropac.TD3(env, target=target, out=tmp_path, **options).learn(60)
    with pytest.raises(dropac.DropacError, match=r"diverged by step \d+: (q|critic_loss) is"):
        agent.learn(5000)
    with pytest.raises(dropac.DropacError, match="diverged"):
        agent.save(tmp_path / "spoilt")
    assert np.isfinite(env.actions).all()
    assert dropac.resume(tmp_path, env=Probe(), target=target).num_timesteps == 60


def test_an_instance_is_never_copied_evaluated_on_or_closed(tmp_path):
    class Hardware(Probe):
        def __reduce_ex__(self, protocol):
            raise AssertionError("copied")

    for index, give in enumerate([lambda env: env, lambda env: lambda: env]):
        env = Hardware()
        agent = dropac.SAC(give(env), out=tmp_path / str(index), eval_every=20, **TINY).learn(60)
        with pytest.raises(dropac.DropacError, match="eval_env"):
            agent.evaluate()
        assert (env.steps, env.resets, env.closes) == (60, 13, 0)
        assert dropac.load(tmp_path / str(index) / "seed-0" / "best.safetensors").training["score"]["value"] == 5
    env = Hardware()
    dropac.SAC(env, **TINY).close()
    assert env.closes == 0


def test_eval_env_is_used_and_must_be_another():
    env, eval_env, records = Probe(), Probe(lambda env: 2.0), []
    dropac.SAC(env, eval_env=eval_env, eval_every=20, eval_episodes=3, **TINY).learn(40, callback=records.append)
    assert [record["mean"] for record in records if record["kind"] == "eval"] == [10, 10]
    assert (env.steps, eval_env.steps, eval_env.closes) == (40, 30, 0)
    with pytest.raises(dropac.DropacError, match="eval_env is the training environment"):
        dropac.SAC(env, eval_env=gym.Wrapper(env), **TINY).learn(1)


def test_the_update_is_compiled_before_the_first_reset(monkeypatch):
    env, resets, compile_update = Probe(), [], LocalEngine.compile
    monkeypatch.setattr(LocalEngine, "compile", lambda *a: (compile_update(*a), resets.append(env.resets)))
    dropac.SAC(env, **TINY).learn(5)
    assert resets == [0] and env.resets == 2


def test_a_warmup_policy_replaces_random_actions(tmp_path):
    env, gentle = Probe(action_space=spaces.Box(0, 8, (1,))), lambda observation: observation[:1] + 2
    dropac.SAC(env, warmup_policy=gentle, out=tmp_path, **TINY).learn(30)
    with pytest.raises(dropac.DropacError, match="warmup_policy"):
        dropac.resume(tmp_path, env=env)
    with pytest.warns(UserWarning, match="new episode"):
        dropac.resume(tmp_path, env=env, warmup_policy=gentle).learn(100)
    assert set(np.ravel(env.actions[:50])) == {2} and len(set(np.ravel(env.actions[50:]))) > 20
    assert np.ravel(env.actions[50:]) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("ending", ["close", "fault", "refusal", "dropped"])
def test_what_was_opened_is_closed(ending, tmp_path):
    made = []

    def make():
        made.append(breaking(30 if ending == "fault" else -1))
        return made[-1]

    if ending in ("fault", "refusal"):
        with pytest.raises(dropac.DropacError):
            kept = dropac.SAC(make, out=tmp_path, **TINY | ({"buffer_size": 10**12} if ending == "refusal" else {}))
            kept.learn(40)
    else:
        agent = dropac.SAC(make, n_envs=2, out=tmp_path, **TINY).learn(40)
        if ending == "close":
            agent.close()
        else:
            del agent
            gc.collect()
    assert made and [env.closes for env in made] == [1] * len(made)


def test_an_endless_evaluation_is_named_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("dropac.training.rollouts.LONGEST_EPISODE", 500)
    with pytest.raises(dropac.DropacError, match=r"had not ended after 500 steps.*eval_time_limit"):
        dropac.SAC("Endless-v0", out=tmp_path, eval_every=30, **TINY).learn(40)
    records = []
    with pytest.warns(UserWarning, match="new episode"):
        dropac.resume(tmp_path, eval_time_limit=7).learn(callback=records.append)
    assert [(record["step"], record["mean"]) for record in records] == [(30, 7)]


def test_an_episode_goes_on_at_the_users_word_unless_they_have_stepped_it():
    env = counting()
    agent = dropac.SAC(env, **TINY).learn(2).learn(1, reset_num_timesteps=False)
    env.step(np.zeros(1, np.float32))
    rows = stored_rows(agent.learn(1, reset_num_timesteps=False).learn(1))
    assert rows.observation[:, 1].tolist() == [0, 1, 2, 0, 0] and rows.continues.tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("reset", lambda seed: np.zeros(3), "reset must return"), ("step", lambda a: (0, 0, 0, {}), "step must return")],
)
def test_the_old_gym_interface_is_named(attribute, value, message):
    env = Probe()
    setattr(env, attribute, value)
    with pytest.raises(dropac.DropacError, match=message):
        dropac.SAC(env, **TINY).learn(1)
