"""Vector environments, worker processes and wrappers that keep statistics or write files."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector
from probes import TINY, Probe, counting

import dropac
from dropac.envs.source import opened, opened_for_evaluation, resolved_id

# Forking a process that has started JAX's threads can hang.
WORKERS = {"context": "spawn", "autoreset_mode": AutoresetMode.SAME_STEP}


def play(stepper, steps):
    stepper.reset(0)
    actions = np.zeros((stepper.count, 1), np.float32)
    return [stepper.step(actions)[0] for _ in range(steps)]


def reusing_its_array():
    shared = np.zeros(3, np.float32)

    def observe(env):
        shared[:] = env.steps, env.age, env.resets
        return shared

    return Probe(observe=observe, length=2)


@pytest.mark.parametrize("wrap", [lambda env: env, vector.DictInfoToList])
def test_the_last_observation_survives_a_reset_in_the_same_step(wrap):
    inner = dropac.noise.SignFlip(reusing_its_array(), 1)
    env = SyncVectorEnv([lambda: inner], autoreset_mode=AutoresetMode.SAME_STEP)
    with opened(wrap(env), {}, None) as stepper:
        transitions = play(stepper, 4)
    assert [transition.next_values[1] for transition in transitions] == [1, 2, 1, 2]
    assert {(transition.reward, transition.clean_reward) for transition in transitions} == {(-1, 1)}
    assert env.envs == [inner]


def test_a_vector_of_nested_observations_is_split_by_environment():
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]), b=spaces.Discrete(9))

    def making(first):
        return lambda: Probe(observe=lambda env: {"a": (first, env.age), "b": first + 1}, observation_space=space)

    with opened(SyncVectorEnv([making(3), making(6)]), {}, None) as stepper:
        play(stepper, 2)
    assert stepper.observations == [{"a": (3, 2), "b": 4}, {"a": (6, 2), "b": 7}]


def test_faults_in_workers_are_named():
    env = AsyncVectorEnv([reusing_its_array], **WORKERS)
    with opened(env, {}, None) as stepper:
        with pytest.raises(dropac.DropacError, match="reuse its observation array"):
            play(stepper, 6)
        env.processes[0].kill()
        env.processes[0].join()
        with pytest.raises(dropac.DropacError, match=r"worker process.*has died"):
            play(stepper, 1)
    env.closed = True


def test_workers_that_copy_are_accepted_and_searched_for_normalisers():
    env = AsyncVectorEnv([lambda: NormalizeObservation(counting(2))], **WORKERS)
    with opened(env, {}, None) as stepper:
        assert len(play(stepper, 10)) == 10 and stepper.spaces.observations.normalised
    with pytest.raises(dropac.DropacError, match="statistics"), opened_for_evaluation(env, {}, None, None):
        pass
    env.close()


def test_evaluation_normalises_as_training_does_and_changes_no_statistics():
    def make():
        return NormalizeObservation(gym.make("Pendulum-v1"))

    given = make()
    with opened(make, {}, None) as training:
        play(training, 50)
        statistics = copy.deepcopy(training.envs[0].obs_rms)
        with opened_for_evaluation(given, {}, None, None, training) as evaluation:
            shown = play(evaluation, 5)[-1].next_values
        plain = opened_for_evaluation("Pendulum-v1", {}, None, None, training)
        with pytest.raises(dropac.DropacError, match="Wrap both"), plain as stepper:
            stepper.serve(training.spaces)
    raw = given.unwrapped._get_obs()
    assert shown == pytest.approx((raw - statistics.mean) / np.sqrt(statistics.var + 1e-8), rel=1e-5)
    assert given.update_running_mean and training.envs[0].obs_rms.count == statistics.count


def test_a_resumed_run_keeps_the_statistics_of_an_environment_that_cannot_be_restored(tmp_path):
    before, after = NormalizeObservation(counting()), NormalizeObservation(counting())
    dropac.SAC(before, out=tmp_path, **TINY).learn(20)
    with pytest.warns(UserWarning, match="new episode"):
        dropac.resume(tmp_path, after)
    assert after.obs_rms.count == before.obs_rms.count and np.array_equal(after.obs_rms.var, before.obs_rms.var)


def test_a_saved_policy_is_not_evaluated_behind_blank_statistics():
    blank = opened_for_evaluation(NormalizeObservation(Probe()), {}, None, None)
    with pytest.raises(dropac.DropacError, match="not with the statistics that the policy was trained with"), blank:
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.Wrapper(NormalizeReward(Probe())),
        lambda: SyncVectorEnv([lambda: NormalizeReward(Probe())]),
        lambda: vector.NormalizeReward(SyncVectorEnv([Probe])),
    ],
)
def test_normalised_rewards_are_refused(make):
    with pytest.raises(dropac.DropacError, match=r"NormalizeReward.*scale_rewards"), opened(make, {}, None):
        pass


def test_an_unknown_clean_reward_is_not_replaced_by_the_noisy_one():
    class Unsure(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"clean_reward": np.inf}

    with opened(Unsure(Probe()), {}, None) as stepper, pytest.warns(UserWarning, match="clean return is unknown"):
        (transition,) = play(stepper, 1)
    assert transition.reward == 1 and np.isnan(transition.clean_reward)


def test_an_old_reset_is_named_also_under_a_wrapper():
    class Old(Probe):
        def reset(self):
            return np.zeros(3)

    with opened(gym.Wrapper(Old()), {}, None) as stepper, pytest.raises(dropac.DropacError, match="seed=None"):
        stepper.reset(0)


def test_an_episode_goes_on_only_if_the_state_is_known_to_be_unchanged():
    world = {"position": 0}

    class Robot(Probe):
        def checkpoint_state(self):
            return dict(world)

        def restore_checkpoint_state(self, state):
            world.update(state)

    for env, known in ((Probe(), False), (Robot(), True), (gym.make("Pendulum-v1"), True)):
        with opened(env, {}, None) as stepper:
            play(stepper, 1)
            stepper.pause()
            assert stepper.can_continue() == known
            stepper.continue_episodes = True
            assert stepper.can_continue()
            if isinstance(env, Robot):
                world["position"] += 1
            else:
                env.step(np.zeros(1, np.float32))
            assert not stepper.can_continue()


def test_an_id_gets_its_latest_version():
    given = ["CartPole", "CartPole-v0", "probes:Aiming", "probes:aiming", "Nothing", Probe]
    assert list(map(resolved_id, given)) == ["CartPole-v1", "CartPole-v0", "probes:Aiming-v0", *given[3:]]


def test_too_many_copies_are_refused_before_any_is_made():
    with pytest.raises(dropac.DropacError, match="n_envs of 1,000,000"):
        dropac.SAC(pytest.fail, n_envs=10**6)


def test_a_function_that_makes_a_mujoco_task_leaves_no_file(tmp_path):
    program = (
        "import gymnasium as gym\n"
        "from dropac.envs.source import opened\n"
        "with opened(lambda: gym.make('HalfCheetah-v5'), {}, None): pass"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
    assert not list(tmp_path.iterdir())
