"""Episodes, actions and observations, whatever the source."""

import numpy as np
import pytest

from dropac.data.logs.read import read_log
from dropac.errors import InputError


def five_steps(**columns):
    base = {"obs_0": np.arange(5.0), "action": [0, 1, 0, 1, 0], "reward": [1, 2, 3, 4, 5]}
    return {name: values for name, values in (base | columns).items() if values is not None}


IDS = {"episode": [0, 0, 1, 1, 1]}


@pytest.mark.parametrize(
    ("columns", "options", "lengths", "terminated"),
    [
        (IDS, {"ends": "terminated"}, [2, 3], [True, True]),
        (IDS, {"ends": "truncated"}, [2, 3], [False, False]),
        (IDS, {"time_limit": 3}, [2, 3], [True, False]),
        (IDS, {"one_step": True}, [1] * 5, [True] * 5),
        (IDS | {"truncated": [0, 0, 0, 0, 1]}, {}, [2, 3], [True, False]),
        (IDS | {"terminated": [0, 1, 0, 0, 0], "truncated": [0, 1, 0, 0, 1]}, {}, [2, 3], [True, False]),
        ({"terminated": [0, 1, 0, 0, 0]}, {}, [2, 3], [True, False]),
        ({"terminated": [1, 0, 0, 0, 1]}, {"time_limit": 3}, [1, 3, 1], [True, False, True]),
        ({"done": [0, 1, 0, 0, 1]}, {"time_limit": 3}, [2, 3], [True, False]),
        ({"done": [0, 1, 0, 0, 1], "terminated": [0, 0, 0, 0, 1]}, {}, [2, 3], [False, True]),
        ({"step": [1, 2, 1, 2, 3]}, {"ends": "terminated"}, [2, 3], [True, True]),
    ],
)
def test_how_episodes_end(columns, options, lengths, terminated):
    log = read_log(five_steps(**columns), **options)
    last = log.starts[1:] - 1
    assert log.lengths.tolist() == lengths
    assert log.terminated[last].tolist() == terminated
    assert np.flatnonzero(log.terminated ^ log.truncated).tolist() == last.tolist()
    assert not (log.terminated & log.truncated).any()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {}, "--one-step"),
        (IDS, {}, "--ends terminated"),
        ({"done": [0, 1, 0, 0, 1]}, {}, "--time-limit N"),
        (IDS, {"time_limit": 2}, "Row 4 .* past --time-limit 2"),
        (IDS | {"terminated": [1, 0, 0, 0, 1]}, {}, "Row 0 .*'terminated'.* goes on"),
        (IDS | {"step": [0, 1, 0, 1, 1]}, {"time_limit": 3}, "Row 4 .*'step'.* repeat"),
        (IDS | {"step": [0, 1, 0, 1, 3]}, {"time_limit": 3}, "Row 4 .*'step'.* missing"),
        ({"reward": [1, 2]}, {"one_step": True}, "differ in length"),
        ({"reward": np.ones((5, 2))}, {"one_step": True}, "no column 'reward'"),
        ({"reward": np.ma.masked_equal([1, 2, 3, 4, 5], 2)}, {"one_step": True}, "Row 1 .* is empty"),
        ({"obs_0": None, "age": [1] * 5}, {"one_step": True}, "--obs .* age"),
        ({"action": np.ones((5, 2), int)}, {"one_step": True}, "--actions continuous"),
        ({"action_prob": [0.5] * 5, "action_logp": [-2] * 5}, {"one_step": True}, "not the logarithm"),
        ({"obs_1": [0] * 5, "next_obs_0": [0] * 5}, {"one_step": True}, "none for obs_1"),
        ({}, {"columns": {"rewad": "x"}}, "Did you mean 'reward'"),
        ({}, {"columns": {"episode": "user"}}, "no column 'user'"),
        ({}, {"obs": "x*"}, "matches no column"),
        ({}, {"ends": "done"}, "'terminated' or 'truncated'"),
        ({}, {"time_limit": 0}, "1 or more"),
    ],
)
def test_what_is_unclear_is_refused(columns, options, message):
    with pytest.raises(InputError, match=message):
        read_log(five_steps(**columns), **options)


def test_guesses_and_signs_of_damage_are_noted():
    columns = five_steps(**IDS, step=[0, 1, 1, 2, 3], terminated=[0, 1, 0, 0, 0], next_obs_0=[1, 9, 3, 9, 9])
    late, unflagged, broken = read_log(columns).notes
    assert "may lack their first rows: 1" in late
    assert "taken as unfinished: 1" in unflagged
    assert "Row 3" in broken


def test_no_row_leads_into_the_next_episode():
    log = read_log(five_steps(**IDS), ends="terminated")
    assert log.next_observations.ravel().tolist() == [1, 1, 3, 4, 4]
    assert log.has_next.tolist() == [True, False, True, True, False]
    assert log.returns(1).tolist() == [3, 12]


def test_next_observations_may_be_given_for_some_rows():
    log = read_log(five_steps(**IDS, next_obs_0=[None, 9, 3, 4, None]), ends="truncated")
    assert log.next_observations.ravel().tolist() == [1, 9, 3, 4, 4]
    assert log.has_next.tolist() == [True, True, True, True, False]


def test_times_put_rows_in_order():
    at = ["2024-01-02", "2024-01-01", "2024-01-01 09:00+02:00", "2024-01-01 08:00Z", "2023-12-31"]
    log = read_log(five_steps(**IDS, at=at), columns={"order": "at"}, ends="terminated")
    assert log.rewards.tolist() == [2, 1, 5, 3, 4]


@pytest.mark.parametrize(
    ("action", "options", "labels", "values"),
    [
        ([5, 3, 5, 3, 9], {}, (3, 5, 9), [1, 0, 1, 0, 2]),
        (list("babab"), {}, ("a", "b"), [1, 0, 1, 0, 1]),
        (np.eye(3)[[0, 2, 0, 2, 2]], {}, (0, 1, 2), [0, 2, 0, 2, 2]),
        ([0.5, 1, 1, 1, 1], {"actions": "discrete"}, ("0.5", "1"), [0, 1, 1, 1, 1]),
        ([0, 100, 3, 4, 5], {"actions": "continuous"}, None, [[0], [100], [3], [4], [5]]),
        ([0.5, 1, 1, 1, 1], {}, None, [[0.5], [1], [1], [1], [1]]),
        (np.full((5, 1), 2.0), {}, None, [[2]] * 5),
    ],
)
def test_kinds_of_action(action, options, labels, values):
    log = read_log(five_steps(action=action), one_step=True, **options)
    assert log.schema.action_labels == labels
    assert log.actions.tolist() == values
    assert log.actions.dtype == (np.int64 if labels else np.float64)


def test_a_density_may_exceed_one():
    log = read_log(five_steps(action=[0.5] * 5, action_prob=[4] * 5), one_step=True)
    np.testing.assert_allclose(log.log_propensities, np.log(4))


def test_other_names_are_mapped():
    columns = {
        "steer": [0.1],
        "x10": [1],
        "x2": [2],
        "next_x10": [3],
        "next_x2": [4],
        "gas": [0.2],
        "Click": [1],
    }
    log = read_log(columns, columns={"reward": "click", "action": "gas,steer"}, obs="*", one_step=True)
    assert log.schema.feature_names == ("x2", "x10")
    assert (log.observations.tolist(), log.next_observations.tolist()) == ([[2, 1]], [[4, 3]])
    assert (log.actions.tolist(), log.rewards.tolist()) == ([[0.2, 0.1]], [1])


def test_numbers_can_be_declared_categories():
    log = read_log(five_steps(obs_0=[7, 3, 7, 3, 3]), categorical="obs_0", one_step=True)
    assert log.schema.feature_names == ("obs_0=3", "obs_0=7")


def test_a_column_of_identifiers_is_refused_before_it_is_encoded():
    rows = 20_000
    columns = {
        "obs_user": [f"u{row}" for row in range(rows)],
        "action": np.zeros(rows),
        "reward": np.ones(rows),
    }
    with pytest.raises(InputError, match="'obs_user' has 20,000 different texts"):
        read_log(columns, one_step=True)


@pytest.mark.parametrize(
    ("columns", "options", "unfinished"),
    [
        ({}, {"time_limit": 2}, [0, 0, 1]),
        ({"step": [0, 1, 0, 1, 0]}, {"time_limit": 2}, [0, 0, 1]),
        ({"truncated": [0, 1, 0, 1, 0]}, {}, [0, 0, 1]),
        ({"done": [0, 1, 0, 0, 0]}, {"ends": "terminated"}, [0, 1]),
        (IDS | {"terminated": [0, 0, 0, 0, 1]}, {}, [1, 0]),
        (IDS | {"terminated": [0] * 5, "truncated": [0, 0, 0, 0, 1]}, {}, [1, 0]),
        (IDS, {"ends": "truncated", "time_limit": 3}, [1, 0]),
        ({"episode": [0, 0, 1, 1, 2], "terminated": [0] * 5}, {}, [0, 0, 1]),
        (IDS | {"terminated": [0] * 5}, {"ends": "truncated"}, None),
        (IDS | {"terminated": [0, 1, 0, 0, 0]}, {"time_limit": 3}, None),
    ],
)
def test_episodes_that_the_export_cut_short_are_unfinished(columns, options, unfinished):
    log = read_log(five_steps(**columns), **options)
    if unfinished is None:
        assert log.unfinished is None
    else:
        assert log.unfinished.tolist() == unfinished
        assert log.truncated[log.starts[1:] - 1][log.unfinished].all()


def test_a_flag_that_stays_on_at_the_goal_ends_one_episode():
    step, episode = np.arange(60) % 10, np.arange(60) // 10
    at_goal = (episode % 3 == 0) & (step >= 4) & (step != 6)
    maze = {"obs": step, "action": step % 2, "reward": at_goal, "terminals": at_goal, "timeouts": step == 9}
    log = read_log(maze)
    assert (log.lengths.tolist(), log.returns().tolist()) == ([5, 10, 10] * 2, [1, 0, 0] * 2)
    assert log.source_rows[4:6].tolist() == [4, 10]
    assert read_log(maze, columns={"terminated": ""}).lengths.tolist() == [10] * 6
    assert read_log(maze | {"terminals": np.ones(60)}).n_episodes == 60


def newest_first(*names):
    step = np.arange(30) % 3
    every = {"episode": np.arange(30) // 3, "obs_0": step, "next_obs_0": step + 1, "time": step, "done": step == 2}
    chosen = {name: every[name] for name in names} | {"obs_0": step, "action": step, "reward": step}
    return {name: values[::-1] for name, values in chosen.items()}


def test_rows_that_are_newest_first_are_refused_or_doubted():
    with pytest.raises(InputError, match="reverse order"):
        read_log(newest_first("episode", "next_obs_0"), ends="truncated")
    assert "newest first" in read_log(newest_first("done"), ends="terminated").doubts[0]
    timed = newest_first("episode", "time")
    assert "--column order=time" in read_log(timed, ends="truncated").doubts[0]
    log = read_log(timed, ends="truncated", columns={"order": "time"})
    assert (log.doubts, log.rewards[:3].tolist()) == ((), [0, 1, 2])


def test_a_time_as_the_step_orders_the_rows():
    times = ["2024-01-02", "2024-01-01", "2024-03-01T09:00", "2024-03-01T08:00", "2023-12-31"]
    assert read_log(five_steps(**IDS, step=times), ends="terminated").rewards.tolist() == [2, 1, 5, 4, 3]


def test_only_damage_that_can_change_an_estimate_is_a_doubt():
    step = np.arange(1000) % 2
    columns = {"obs_0": step, "next_obs_0": step + 1, "action": step, "reward": step, "terminated": step}
    for broken, doubts in ((1, 0), (50, 1)):
        columns["next_obs_0"][: 2 * broken] = 7
        log = read_log(columns)
        assert (len(log.notes), len(log.doubts)) == (1, doubts)


def test_unused_columns_are_kept_unless_the_propensities_vary():
    columns = five_steps(episode=[1, 1, 0, 0, 0], ward=list("aabab"), risk=[0.5, 1, 2, 3, None], name=list("vwxyz"))
    log = read_log(columns | {"action_prob": [0.5] * 5, "weights": np.zeros(9)}, ends="terminated")
    assert log.source_rows.tolist() == [2, 3, 4, 0, 1]
    np.testing.assert_equal(log.unused, {"ward": [1, 0, 1, 0, 0], "risk": [2, 3, np.nan, 0.5, 1]})
    assert read_log(columns | {"action_prob": [0.5, 0.2] + [0.5] * 3}, ends="terminated").unused == {}


def test_episodes_whose_rows_alternate_are_doubted_until_their_id_is_named():
    step = np.arange(12) // 2 % 3
    sessions = np.arange(12) // 6 * 2 + np.arange(12) % 2
    others = {f"note_{letter}": step for letter in "abcdefghijklmnopqrstuvwxyz"}
    columns = others | {"session_id": sessions, "obs_0": step, "action": step, "reward": step, "terminated": step == 2}
    [doubt] = read_log(columns).doubts
    assert "--column episode=session_id" in doubt
    assert read_log(columns, obs="*").doubts == (doubt,)
    log = read_log(columns, columns={"episode": "session_id"})
    assert (log.doubts, log.returns().tolist()) == ((), [3] * 4)
    assert read_log(columns, columns={"episode": ""}).doubts == ()


def test_an_id_that_spans_whole_episodes_is_no_doubt():
    assert read_log(five_steps(user_id=list("aaabb"), terminated=[0, 1, 1, 0, 1])).doubts == ()


def test_a_few_prices_as_a_continuous_action_get_a_note():
    prices = np.tile([4.99, 9.99, 19.99], 10)
    columns = {"obs_0": prices, "action": prices, "reward": prices**2}
    [note] = read_log(columns, one_step=True).notes
    assert "only 3 different values" in note
    assert read_log(columns, one_step=True, actions="continuous").notes == ()
    assert read_log(columns, one_step=True, actions="discrete").schema.action_labels == ("4.99", "9.99", "19.99")
