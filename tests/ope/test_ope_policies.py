"""The kinds of policy that `ope` takes, the episodes that they saw, and the command."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import tyro

import dropac
from dropac.cli.ope import Ope
from dropac.data.logs.fingerprints import episode_fingerprints, remember, seen_episodes
from dropac.data.logs.write import write_log
from dropac.errors import InputError
from dropac.ope import evaluate

BANDIT = "dropac.envs.exact:dropac/Bandit-v0"


def clicks(seed, rows=1000, states=3, actions=("blue", "red")):
    """Red is clicked 70% of the time, and blue 30%."""
    rng = np.random.default_rng(seed)
    chosen = rng.integers(2, size=rows)
    columns = {"obs": rng.integers(states, size=rows), "action": np.array(actions)[chosen]}
    return columns | {"reward": 1.0 * (rng.random(rows) < 0.3 + 0.4 * chosen), "action_prob": np.full(rows, 0.5)}


def read(*parts, shuffle=False):
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.random.default_rng(0).permutation(len(columns["obs"])) if shuffle else slice(None)
    return dropac.read_log({name: values[order] for name, values in columns.items()}, one_step=True)


def zero_q(observations, actions):
    return np.zeros(len(observations))


@pytest.fixture(scope="module")
def bandit_policy():
    """An untrained policy, given preferences."""
    with dropac.EnergyAC(BANDIT) as agent:
        *hidden, last = agent.policy.actor
        return replace(agent.policy, actor=(*hidden, last._replace(bias=np.float32([0, 1, 0]))))


@pytest.mark.parametrize("algo", [dropac.SAC, dropac.TD3])
def test_a_policy_has_weight_one_on_its_own_log(algo):
    with algo("Pendulum-v1", **{"exploration_noise": 0.6} if algo is dropac.TD3 else {}) as agent:
        log = dropac.collect(agent, "Pendulum-v1", episodes=2)
        result = evaluate(log, agent, stochastic=True, q_function=zero_q)
    assert result.log_weights == pytest.approx([0, 0], abs=1e-3)
    assert result.kernel_width is None


def test_deterministic_and_stochastic_values_of_a_saved_policy(bandit_policy, tmp_path):
    log, rewards = dropac.collect("uniform", BANDIT, episodes=1500), gym.make(BANDIT).unwrapped.mdp.rewards.mean(0)
    path, probabilities = bandit_policy.save(tmp_path / "policy"), np.exp([0, 1, 0]) / (2 + np.e)
    assert evaluate(log, path).value == pytest.approx(rewards[1], abs=0.02)
    assert evaluate(log, path, stochastic=True).value == pytest.approx(rewards @ probabilities, abs=0.02)
    with pytest.raises(InputError, match="--actions discrete"):
        evaluate(read(clicks(0, actions=(0.5, 1.5))), path)


def test_an_object_with_predict_gets_observations_from_its_space():
    class Model:
        observation_space, rng = gym.spaces.Discrete(3), np.random.default_rng(0)

        def predict(self, observations, deterministic=False):
            assert (observations.ndim, observations.dtype) == (1, np.int64)
            return np.where(deterministic | (self.rng.random(len(observations)) < 0.25), "red", "blue"), None

    assert evaluate(read(clicks(0)), Model()).value == pytest.approx(0.7, abs=0.05)
    assert evaluate(read(clicks(0)), Model(), stochastic=True).value == pytest.approx(0.4, abs=0.05)


def test_a_dict_policy_gets_its_parts_by_name():
    class Model:
        observation_space = gym.spaces.Dict(side=gym.spaces.Discrete(2, start=1), gap=gym.spaces.Box(0, 9, (2,)))

        def predict(self, observations):
            assert (observations["gap"] == [7, 8]).all()
            return observations["side"] - 1

    side, action = np.random.default_rng(0).integers(2, size=(2, 400))
    table = pd.DataFrame({"obs_side": side + 1, "obs_gap_1": 8, "obs_gap_0": 7, "action": action, "action_prob": 0.5})
    table["reward"] = 1.0 * (action == side)
    assert evaluate(dropac.read_log(table, one_step=True), Model()).value == pytest.approx(1, abs=0.01)
    with pytest.raises(InputError, match="side"):
        evaluate(dropac.read_log(table.rename(columns={"obs_side": "obs_wind"}), one_step=True), Model())


def test_a_scikit_learn_model_gets_its_columns_by_name():
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    old, north, action = np.random.default_rng(0).integers(2, size=(3, 400))
    features = pd.DataFrame({"Old": old, "Region": np.where(north, "north", "south")})
    table = features.assign(action=action, action_prob=0.5, reward=1.0 * (action == old * north))
    log = dropac.read_log(table, obs=["region", "old"], one_step=True)
    encoder = make_column_transformer((OneHotEncoder(), ["Region"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, DecisionTreeClassifier()).fit(features, old * north)
    on_dummies = DecisionTreeClassifier().fit(pd.get_dummies(features), old * north)
    assert [each.value for each in evaluate(log, [pipeline, on_dummies]).policies] == pytest.approx([1, 1], abs=0.01)
    unnamed = evaluate(log, DecisionTreeClassifier().fit(log.observations, old * north == 1))
    assert unnamed.value == pytest.approx(1, abs=0.01)
    assert "region=north, region=south, old in that order" in unnamed.warnings[0]
    with pytest.raises(InputError, match="'Old', which is missing"):
        evaluate(dropac.read_log(table, obs=["region"], one_step=True), pipeline)
    with pytest.raises(InputError, match="reads 1 columns, but gets 3"):
        evaluate(log, DecisionTreeClassifier().fit(old[:, None], old))


def test_indices_for_a_log_of_labels_are_refused():
    model = SimpleNamespace(predict=lambda observations: np.ones(len(observations), int))
    with pytest.raises(InputError, match=r"gives the action 1, but the log has .*'red'"):
        evaluate(read(clicks(0)), model)
    result = evaluate(read(clicks(0, actions=(2, 3))), model)
    assert not result.reliable and "gives the action 1" in result.warnings[-1]


def test_a_function_may_know_more_actions_than_the_log():
    result = evaluate(read(clicks(0, actions=(1, 3))), lambda s: np.tile([0, 0, 0, 1.0], (len(s), 1)))
    assert (result.value, result.reliable) == (pytest.approx(0.7, abs=0.05), True)


@pytest.mark.parametrize(
    ("policy", "options", "words"),
    [
        (lambda s: s[:, 0], {}, r"shape \(1000, 2\)"),
        (lambda s: np.ones((len(s), 2)), {}, "sum to 1"),
        (lambda s: np.full((len(s), 2), np.nan), {}, "NaN"),
        (3, {}, "not a policy"),
        ([], {}, "no policy"),
        ("missing", {}, "no policy at"),
        ("uniform", {"device": "tpu"}, "device must be"),
        ("uniform", {"gamma": 1.5}, "from 0 to 1"),
        ("uniform", {"q_function": lambda s, a: 0}, "one finite number"),
    ],
)
def test_mistakes_are_explained(policy, options, words):
    with pytest.raises(InputError, match=words):
        evaluate(read(clicks(0)), policy, **options)


@pytest.mark.parametrize("states", [3, 400, 10**6])
@pytest.mark.parametrize("shuffle", [False, True])
def test_exactly_the_seen_episodes_go(states, shuffle):
    source, place = read(clicks(0, states=states)), np.arange(1000) % 10
    marks = [remember(source.select(part), source) for part in (place < 8, place == 8)]
    again = read(clicks(0, states=states), shuffle=shuffle)
    left = again.select(~seen_episodes(again, marks).episodes)
    assert sorted(episode_fingerprints(left)) == sorted(episode_fingerprints(source.select(place == 9)))
    assert seen_episodes(read(clicks(0, states=states), clicks(1, states=states)), marks).episodes.sum() == 900


@pytest.mark.parametrize("states", [3, 30, 400, 10**4])
@pytest.mark.parametrize("rows", [100, 1000, 20_000])
def test_a_fresh_log_that_repeats_contents_by_chance_keeps_them(states, rows):
    marks = [remember(read(clicks(0, states=states)))]
    assert not seen_episodes(read(clicks(1, rows, states)), marks).episodes.any()


def marks_of(source, format_3):
    """Of the first 800 episodes. Format 3 had only the fingerprints with rewards."""
    mark = remember(source.select(np.arange(800)), source)
    return [{name: value for name, value in mark.items() if not (format_3 and "decisions" in name)}]


@pytest.mark.parametrize("format_3", [False, True])
@pytest.mark.parametrize("states", [3, 10**6])
@pytest.mark.parametrize("outcome", [lambda clicked: 9 * clicked, lambda clicked: clicked + 0.5])
def test_the_seen_episodes_do_not_depend_on_the_rewards(format_3, states, outcome):
    source = read(clicks(0, states=states))
    marks = marks_of(source, format_3)
    seen = seen_episodes(replace(source, rewards=outcome(source.rewards)), marks)
    assert np.array_equal(seen.episodes, np.arange(1000) < 800) and not seen.doubts
    assert not seen_episodes(read(clicks(1, states=states)), marks).episodes.any()


def test_a_format_3_mark_finds_long_episodes_of_which_some_rewards_came_late():
    source = dropac.read_log(clicks(0, rows=3000, states=10**6), time_limit=3)
    late = replace(source, rewards=source.rewards + (np.arange(3000) % 7 == 0))
    assert np.array_equal(seen_episodes(late, marks_of(source, True)).episodes, np.arange(1000) < 800)


@pytest.mark.parametrize(("states", "certain"), [(3, False), (10**6, True)])
def test_a_shuffled_log_with_another_outcome(states, certain):
    table = clicks(0, states=states)
    seen = seen_episodes(read(table | {"reward": table["reward"] + 5}, shuffle=True), marks_of(read(table), False))
    assert (seen.episodes.sum(), not seen.doubts) == (800, certain)


def test_the_folder_of_a_run_from_a_log_means_its_best_policy(bandit_policy, tmp_path):
    log = dropac.collect("uniform", BANDIT, episodes=100)
    for name, seen in (("online", []), ("offline", [remember(log.select(np.arange(50)), log)])):
        last, best = (
            replace(bandit_policy, seen=seen).save(tmp_path / name / "seed-0" / file) for file in ("policy", "best")
        )
        assert evaluate(log, tmp_path / name).policy_file == str(best if seen else last)
        assert evaluate(log, last).policy_file == str(last)


def test_distinct_episodes_are_found_in_any_mixture():
    old = clicks(0, states=10**7)
    some = {name: values[:300] for name, values in old.items()}
    assert seen_episodes(read(some, clicks(1, states=10**7), shuffle=True), [remember(read(old))]).episodes.sum() == 300


def test_policies_are_scored_on_episodes_that_none_saw(bandit_policy, tmp_path):
    log = dropac.collect("uniform", BANDIT, episodes=300)
    parts = np.split(np.arange(300), 3)
    first, second, third = (replace(bandit_policy, seen=[remember(log.select(part), log)]) for part in parts)
    write_log(log, tmp_path / "log.csv")
    result = evaluate(tmp_path / "log.csv", [first.save(tmp_path / "first"), second]).policies[0]
    assert (result.episodes, result.episodes_left_out) == (100, 200)
    assert result.logged_value == pytest.approx(log.returns()[200:].mean())
    with pytest.raises(InputError, match="No episode is left"):
        evaluate(log, [first, second, third])


def test_the_command(cli, capsys):
    def ope(line):
        tyro.cli(Ope, args=f"log.csv {line}".split()).run([])
        return capsys.readouterr().out

    write_log(read(clicks(0)), "log.csv")
    (cli.folder / "ope_rules.py").write_text("def red(s):\n    return [[0, 1]] * len(s)\n")
    one = json.loads(ope("--policy ope_rules:red --json"))
    assert one.keys() >= {"value", "interval", "reliable", "warnings", "logged_value", "difference_interval", "gamma"}
    assert (one["verdict"], list(one["estimates"]["wdr"])) == ("better", ["value", "interval"])
    assert "better than the logging policy" in ope("--policy ope_rules:red")
    both = "--policy uniform --policy ope_rules:red"
    assert [each["policy"] for each in json.loads(ope(f"{both} --json"))["policies"]] == ["uniform", "ope_rules:red"]
    assert "Ranking: ope_rules:red, uniform" in ope(f"{both} --plot plots/ope.png")
    assert (cli.folder / "plots/ope.png").read_bytes().startswith(b"\x89PNG")
    ope(f"{both} --plot plots/ope.png")
    (cli.folder / "mine.svg").write_text("<svg/>")
    for line, words in [
        (f"{both} --plot mine.svg", "already exists"),
        ("", "--policy"),
        ("--policy ope_rules:rad", "'red'"),
        (f"{both} --plot x.txt", ".png"),
    ]:
        with pytest.raises(InputError, match=words):
            ope(line)
