import warnings

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from probes import SMALL, TINY, Probe, counting, same_weights, stored_rows

import dropac
from dropac.data.replay import UNKNOWN_LOG_MU
from dropac.learner.engine import sample_block
from dropac.training.safe_start import SafeStart

UNIT = Box(-1, 1, (1,), np.float32)


class Echo(gym.Env):
    """Shows a fresh number. The action that is due `delay` steps later should be half the number of `lag` steps ago."""

    observation_space = action_space = UNIT

    def __init__(self, lag=0, delay=0):
        self.lag, self.delay = lag, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.actions = [0.0] * (self.lag + self.delay), [0.0] * self.delay
        return self.show(), {}

    def step(self, action):
        self.actions.append(float(action[0]))
        error = self.actions[-1 - self.delay] - self.shown[-1 - self.lag - self.delay] / 2
        return self.show(), -abs(error), False, len(self.actions) == 40, {}

    def show(self):
        self.shown.append(self.np_random.uniform(-1, 1))
        return np.float32(self.shown[-1:])


class Goal(gym.Env):
    """A point moves in a plane, far from the origin. It costs 1 a step until it is at its goal."""

    observation_space = Dict(dict.fromkeys(["achieved_goal", "desired_goal"], Box(-np.inf, np.inf, (2,), np.float64)))
    action_space = Box(-1, 1, (2,), np.float32)

    def __init__(self, ends=False):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = 100 + self.np_random.uniform(-1, 1, (2, 2))
        self.age = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.age = self.place + 0.25 * action, self.age + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        observation = {"achieved_goal": self.place, "desired_goal": self.goal}
        return observation, reward, self.ends and reward == 0, self.age == 15, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.1)

    def checkpoint_state(self):
        return {"place": self.place, "goal": self.goal, "age": self.age}

    def restore_checkpoint_state(self, state):
        vars(self).update(state)


class Doors(gym.Env):
    """Door 3 pays most and door 0 least. Which are open is not in the observation, and a closed one is an error."""

    observation_space, action_space = UNIT, Discrete(4)

    def __init__(self, by_method=False):
        if by_method:
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show()

    def step(self, action):
        assert self.open[action]
        self.age += 1
        observation, info = self.show()
        return observation, float(action), False, self.age == 6, info

    def show(self):
        self.open = np.append(True, self.np_random.random(3) < 0.5)
        return np.zeros(1, np.float32), {} if "action_masks" in vars(self) else {"action_mask": self.open.astype("i1")}


def block_of(agent):
    loop = agent._run.loop
    packed = sample_block(loop.learner, loop.replay, 0).rows
    return loop.learner.layout.sampled.unpack(packed.reshape(-1, packed.shape[-1]))


def drive(policy, observations):
    actions, state = [], None
    for observation in observations:
        action, state = policy.predict(observation, state=state)
        actions.append(action)
    return np.array(actions)


def test_a_sampled_row_looks_back_only_within_its_episode_also_after_the_ring_wraps():
    agent = dropac.SAC(counting(), history=3, **TINY | {"buffer_size": 63}).learn(100)
    rows, stored = block_of(agent), stored_rows(agent)
    assert stored.observation.shape == (63, 3)
    step, age = rows.observation[:, :2].T
    back = np.minimum(age, step - stored.observation[0, 0])
    assert np.array_equal(rows.observation[:, [3, 6]], back[:, None] >= [1, 2])
    taken = np.concatenate(agent.get_env().actions)
    expected = taken[step.astype(int)[:, None] - [1, 2, 3]] * (back[:, None] >= [1, 2, 3])
    np.testing.assert_allclose(rows.observation[:, 9:], expected, atol=1e-5)
    np.testing.assert_allclose(
        rows.next_observation[:, 9:], np.hstack([np.tanh(rows.action), expected[:, :2]]), atol=1e-5
    )


def test_with_a_delay_the_critic_gets_the_action_that_took_effect_and_the_actor_what_it_knew():
    agent = dropac.SAC(counting(length=8), action_delay=2, **TINY).learn(100)
    rows, taken = block_of(agent), np.concatenate(agent.get_env().actions)
    step = rows.observation[:, 0].astype(int)
    assert rows.observation[:, 1].min() == 2 and np.array_equal(rows.reward, step + 1)
    assert np.array_equal(rows.seen[:, 0], step - 2) and np.array_equal(rows.next_seen[:, 0], step - 1)
    np.testing.assert_allclose(np.tanh(rows.action[:, 0]), taken[step - 2], atol=1e-5)


def test_a_history_learns_what_one_observation_cannot_show():
    agent = dropac.SAC(lambda: Echo(lag=2), history=3, gamma=0.5, **SMALL).learn(2500)
    assert agent.evaluate(5)["mean"] > -4


@pytest.mark.parametrize(("env", "is_advised"), [("no speed", True), ("Pendulum-v1", False)])
def test_a_run_says_when_it_needs_a_history(env, is_advised):
    if env == "no speed":
        env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda seen: seen[:2], Box(-1, 1, (2,)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        dropac.SAC(env, **TINY | {"learning_starts": 1500}).learn(1540)
    assert any("--history" in str(each.message) for each in caught) == is_advised


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("SAC", "Pendulum-v1", {"history": 3}),
        ("TD3", "Pendulum-v1", {"action_delay": 1, "normalise_observations": False}),
        ("EnergyAC", "FrozenLake-v1", {"history": 2}),
    ],
)
def test_predict_onnx_and_a_log_carry_the_same_history(algo, env, options, tmp_path):
    policy = dropac.load(getattr(dropac, algo)(env, **TINY | options).learn(300).save(tmp_path / "policy"))
    space = gym.make(env).observation_space
    space.seed(0)
    observations = np.array([space.sample() for _ in range(30)])
    actions = drive(policy, observations)
    assert len(np.unique(actions)) > 1

    session = onnxruntime.InferenceSession(dropac.export_onnx(policy, tmp_path / "policy.onnx"))
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for observation, action in zip(observations, actions, strict=True):
        exported, state = session.run(None, {"observation": observation[None], "state": state})
        np.testing.assert_allclose(exported[0], action, atol=1e-4)

    values, units = policy.spaces.observations.encode(observations), policy.spaces.actions.to_unit(actions)
    np.testing.assert_allclose(policy.act(policy.history.along(values, units, np.arange(30))), actions, atol=1e-4)


def test_episode_start_wipes_only_its_own_row_and_a_wrong_state_is_refused():
    policy = dropac.SAC("Pendulum-v1", history=3, **TINY).learn(100).policy
    first, second = np.random.default_rng(0).uniform(-1, 1, (2, 2, 3))
    state = policy.predict(first)[1]
    actions = policy.predict(second, state=state, episode_start=np.array([True, False]))[0]
    np.testing.assert_allclose(
        actions, [drive(policy, second[:1])[0], drive(policy, [first[1], second[1]])[1]], atol=1e-6
    )
    with pytest.raises(dropac.DropacError, match="not what predict returned"):
        policy.predict(second[0], state=state)


def test_smoothness_calms_the_actions_and_leaves_the_returns_alone():
    observations = np.random.default_rng(0).uniform(-1, 1, (100, 1))
    changes = []
    for smoothness in (0.01, 10):
        env, records = gym.wrappers.RecordEpisodeStatistics(Echo()), []
        agent = dropac.SAC(env, smoothness=smoothness, gamma=0.5, **SMALL).learn(1500, callback=records.append)
        changes.append(np.abs(np.diff(drive(agent, observations)[:, 0])).mean())
        returns = [record["observed_return"] for record in records if record["kind"] == "episode"]
        np.testing.assert_allclose(returns, env.return_queue)
    assert changes[1] < changes[0] / 2


def test_a_safe_start_keeps_near_the_controller_and_ends_up_better():
    records = []
    agent = dropac.SAC(Echo, warmup_policy=lambda seen: seen / 4, gamma=0.5, log_every=100, **SMALL)
    rows = stored_rows(agent.learn(4000, callback=records.append))
    distances = np.abs(np.tanh(rows.action) - rows.observation / 4)[:, 0]
    assert distances[:200].max() < 1e-5 and 0.04 < distances[200:240].max() < 0.0501
    assert (rows.log_mu[200:240][distances[200:240] > 0.04999] == UNKNOWN_LOG_MU).all()
    returns = [record["observed_return"] for record in records if record["kind"] == "episode"]
    assert min(returns) > 1.5 * min(returns[:5]) and agent.evaluate(5)["mean"] > 0.85 * np.mean(returns[:5])


def test_the_departure_grows_with_good_episodes_and_halves_after_a_bad_one():
    start = SafeStart()
    for reward in (9.0, -9999.0, 11.0):
        start.observe(0, reward, ends=True, warming_up=True)
    departures = [start.departure]
    for reward in (10.0, 2.0, 9.0):
        start.observe(0, reward, ends=True, warming_up=False)
        departures.append(start.departure)
    assert departures[1] > departures[0] and departures[2:] == [departures[1] / 2] * 2


def test_each_environment_gets_its_own_copy_of_a_controller_with_a_memory():
    class Ramp:
        def reset(self):
            self.level = 0.0

        def __call__(self, seen):
            self.level += 0.1
            return [self.level]

    rows = stored_rows(dropac.SAC(counting, warmup_policy=Ramp(), n_envs=3, **TINY).learn(45))
    np.testing.assert_allclose(np.tanh(rows.action[:, 0]), 0.1 * (rows.observation[:, 1] + 1), atol=1e-5)


def test_a_controller_may_not_take_a_closed_action_or_misread_normalised_observations():
    with pytest.raises(dropac.DropacError, match="closed action"):
        dropac.EnergyAC(Doors, warmup_policy=lambda seen: 3, **TINY).learn(40)
    with pytest.raises(dropac.DropacError, match="normalised observations"):
        dropac.SAC(gym.wrappers.NormalizeObservation(Echo()), warmup_policy=lambda seen: seen)


def test_the_guard_comes_back_with_the_controller(tmp_path):
    options = {"warmup_policy": lambda seen: [0.0]}
    dropac.SAC("Pendulum-v1", out=tmp_path, **TINY | options).learn(100)
    with pytest.warns(UserWarning, match="Pass warmup_policy= again"):
        dropac.resume(tmp_path).learn(1)
    assert np.abs(stored_rows(dropac.resume(tmp_path, **options).learn(50)).action[-50:]).max() < 0.051


def test_a_discrete_safe_start_begins_as_the_controller():
    def balance(seen):
        return int(seen[2] + 0.5 * seen[3] > 0)

    records = []
    agent = dropac.EnergyAC("CartPole-v1", warmup_policy=balance, **SMALL).learn(2500, callback=records.append)
    assert min(record["length"] for record in records if record["kind"] == "episode") > 150
    assert agent.evaluate(3)["mean"] > 150


def test_between_episodes_no_step_waits_and_the_reset_comes_after_the_updates(monkeypatch):
    env, ages = Probe(length=45), []
    agent = dropac.SAC(env, update_between_episodes=True, eval_every=100, **TINY)
    engine = agent._run.loop.engine
    for name in ("start", "finish"):
        method = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda *given, method=method: ages.append(env.age) or method(*given))
    records = []
    agent.learn(400, callback=records.append)
    assert set(ages) == {45} and len(ages) == 2 * ((360 - 50) // 32) and env.resets == 9
    assert [record["step"] for record in records if record["kind"] == "eval"] == [135, 225, 315]


@pytest.mark.parametrize("ends", [False, True])
def test_relabelled_rows_have_the_reward_and_the_ending_of_their_new_goal(ends):
    agent = dropac.SAC(Goal(ends), **TINY | {"learning_starts": 2000, "buffer_size": 1700}).learn(1990)
    rows, origin = block_of(agent), agent.policy.spaces.observations.origin
    achieved, desired = np.split(rows.next_observation + origin, 2, axis=1)
    assert agent.config.hindsight and (rows.reward == 0).mean() > 5 * (stored_rows(agent).reward == 0).mean()
    assert np.array_equal(rows.reward, Goal().compute_reward(achieved, desired, {}))
    assert np.array_equal(rows.observation[:, 2:], rows.next_observation[:, 2:])
    assert np.array_equal(rows.terminated, ends & (rows.reward == 0))


def test_hindsight_reaches_goals_and_leaves_noise_in_the_reward():
    assert dropac.SAC(Goal, gamma=0.9, **SMALL).learn(5000).evaluate(20)["mean"] > -9
    assert block_of(dropac.SAC(Goal, noise="gaussian:3", **TINY).learn(100)).reward.std() > 2
    with pytest.raises(dropac.DropacError, match="achieved_goal and desired_goal"):
        dropac.SAC("Pendulum-v1", hindsight=True)


@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_closed_actions_are_never_taken(by_method, mode):
    makers = [lambda: Doors(by_method)] * 2
    env = makers[0]() if mode is None else gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    agent = dropac.EnergyAC(env, eval_env=makers[0], **TINY).learn(150)
    assert agent.policy.masked and agent.evaluate(2)["lengths"] == [6, 6]


def test_values_and_choices_count_only_open_actions():
    agent = dropac.EnergyAC(Doors, gamma=0.5, target_entropy=0.01, **SMALL).learn(3000)
    masks = [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 1, 0]]
    assert agent.predict(np.zeros((3, 1)), action_masks=masks)[0].tolist() == [3, 1, 2]
    best_open = 3 / 2 + 2 / 4 + 1 / 8
    assert agent.q_value(np.zeros(1), 0) == pytest.approx(best_open, abs=0.3)


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("SAC", "Pendulum-v1", {"history": 3, "action_delay": 2, "smoothness": 1, "n_envs": 2}),
        ("SAC", "Pendulum-v1", {"warmup_policy": lambda seen: -0.1 * seen[2:]}),
        ("SAC", "Pendulum-v1", {"update_between_episodes": True}),
        ("TD3", Goal, {"buffer_size": 200}),
        ("EnergyAC", "Taxi-v4", {}),
    ],
)
def test_each_part_resumes_exactly(algo, env, options, tmp_path):
    make = getattr(dropac, algo)
    make(env, out=tmp_path, **TINY | options).learn(430)
    again = {name: value for name, value in options.items() if name == "warmup_policy"}
    resumed = dropac.resume(tmp_path, env=env, **again).learn(400)
    assert same_weights(resumed, make(env, **TINY | options).learn(830))
