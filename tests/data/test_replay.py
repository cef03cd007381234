import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import TINY, Probe, stored_rows

import dropac
from dropac.data.replay import Replay, RowLayout, Step

LAYOUT = RowLayout((0,), 1)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    capacities=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    events=st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=60),
    window=st.integers(1, 6),
)
def test_a_window_continues_exactly_where_its_episode_does(capacities, events, window):
    """Each row's fields hold its own number, so a window shows which rows it joined."""
    replay, history, successor = Replay(LAYOUT, capacities), [[] for _ in capacities], {}
    for number, (stream, first) in enumerate(events):
        rows = history[stream % len(capacities)]
        if rows and not first:
            successor[rows[-1]] = number
        replay.extend({stream % len(capacities): [Step(number, number, -number, 0, number, False, first or not rows)]})
        rows.append(number)
    windows = LAYOUT.unpack(replay.sample(np.random.default_rng(0), 1, window, 600)[0])
    numbers = windows.observation[..., 0]
    expected_next = np.vectorize(lambda number: successor.get(number, -1))(numbers)
    continues = windows.continues == 1
    assert np.array_equal(continues, expected_next >= 0)
    assert np.array_equal(windows.next_action[continues, 0], expected_next[continues])
    assert np.array_equal(windows.next_log_mu[continues], -expected_next[continues])
    assert np.array_equal(numbers[1:][continues[:-1]], expected_next[:-1][continues[:-1]])
    held = {number for rows, capacity in zip(history, capacities, strict=True) for number in rows[-capacity:]}
    assert all(set(step) == held for step in numbers)


@pytest.mark.parametrize("together", [2, 7, 40])
def test_steps_written_together_give_the_rows_that_they_give_one_by_one(together):
    rng = np.random.default_rng(0)
    singly, jointly = Replay(LAYOUT, [1, 5, 50]), Replay(LAYOUT, [1, 5, 50])
    for _ in range(6):
        new = {0: [], 1: [], 2: []}
        for stream in rng.integers(3, size=together).tolist():
            new[stream].append(Step(*rng.random(5), False, not singly.added[stream] or rng.random() < 0.3))
            singly.extend({stream: [new[stream][-1]]})
        jointly.extend(new)
        assert jointly.added == singly.added and np.array_equal(jointly.rows, singly.rows)


def test_rows_are_equally_likely_across_uneven_streams():
    replay = Replay(LAYOUT, [10, 10])
    for number, stream in enumerate([0, 1, 1, 1]):
        replay.extend({stream: [Step(number, 0, 0, 0, 0, False, True)]})
    numbers = replay.sample(np.random.default_rng(0), 1, 3, 10_000)[..., 0]
    assert np.bincount(numbers.ravel().astype(int)) / numbers.size == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_log_mu_is_that_of_the_actor_that_acted(name):
    """Until the first block of updates is over, the initial actor acts."""
    agent = getattr(dropac, name)(Probe(), **TINY, **({"exploration_noise": 2.0} if name == "TD3" else {}))
    initial = agent.policy
    rows = stored_rows(agent.learn(80))
    assert rows.log_mu[:50] == pytest.approx(-np.log(2))
    actions = initial.distribution.to_unit(rows.action[50:])
    assert rows.log_mu[50:] == pytest.approx(initial.log_prob(rows.observation[50:], actions), abs=1e-3)
    assert (np.abs(actions) == 1).any() == (name == "TD3")


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(dropac.DropacError, match=r"needs 56,000\.0 GB.*buffer_size"):
        dropac.SAC("Pendulum-v1", buffer_size=10**12)


@pytest.mark.parametrize("added", [100, 250])
def test_recency_favours_the_newest_rows_of_each_stream_also_after_wrapping(added):
    replay = Replay(LAYOUT, [100, 100])
    for stream, step in np.ndindex(2, added):
        replay.extend({stream: [Step(np.array([step]), np.zeros(1), 0.0, stream, np.zeros(1), False, True)]})
    rows = LAYOUT.unpack(replay.rows[replay.positions(np.random.default_rng(0), 1, 1, 20_000, recency=2).ravel()])
    ages = added - 1 - rows.observation[:, 0]
    assert [np.mean(ages < 4), np.mean(ages < 25), rows.reward.mean()] == pytest.approx([0.2, 0.5, 0.5], abs=0.015)
    windows = replay.rows[replay.positions(np.random.default_rng(0), 1, 4, 20_000, recency=2).ravel(), 0]
    assert np.mean(windows == added - 100) < 0.01
