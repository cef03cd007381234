"""Gaps, dates and very many categories mean the same in training, in `predict` and in ONNX."""

from datetime import date

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from gymnasium.spaces import Box
from probes import TINY, Probe

import dropac
from dropac.data.logs.rows import policy_values
from dropac.inference.dates import parse_dates

SMALL = {name: value for name, value in TINY.items() if name != "learning_starts"}
ROWS = 3000
ROW = {"income": 1e9 + 3, "age": 30.0, "town": "Oslo", "joined": "2024-02-01", "shop": "s0007"}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "income": np.where(rng.random(ROWS) < 0.3, np.nan, 1e9 + rng.integers(9, size=ROWS)),
        "age": rng.integers(20, 61, ROWS),
        "town": rng.choice(["Oslo", "Rome", None], ROWS),
        "joined": np.datetime64("2024-01-01") + rng.integers(90, size=ROWS),
        "shop": [f"s{row % 1500:04}" for row in range(ROWS)],
    }
    return pd.DataFrame(columns | {"action": rng.uniform(-1, 1, ROWS), "reward": 0.0, "action_prob": 0.5})


@pytest.fixture(scope="module")
def log(frame):
    return dropac.read_log(frame, obs=list(ROW), time_limit=10)


@pytest.fixture(scope="module")
def policy(log, tmp_path_factory):
    policy = dropac.TD3.from_log(log, **SMALL).policy
    policy.actor[-1].weight[:] = np.random.default_rng(0).normal(0, 0.3, policy.actor[-1].weight.shape)
    return dropac.load(policy.save(tmp_path_factory.mktemp("gaps") / "policy"))


def act(policy, **changes):
    return policy.predict(ROW | changes)[0].item()


def test_every_form_of_the_rows_gives_the_same_actions(frame, log, policy, tmp_path):
    expected = policy.act(policy_values(log, policy.spaces.observations))
    assert np.ptp(expected) > 0.1
    as_text = frame.assign(joined=frame.joined.dt.strftime("%d %B %Y"))
    forms = [frame, frame.convert_dtypes(), as_text, pl.from_pandas(frame), pl.from_pandas(frame).to_arrow()]
    for form in [*forms, log.observations, log.columns(), as_text[list(ROW)].to_numpy()]:
        np.testing.assert_allclose(policy.predict(form)[0], expected, atol=1e-5)
    model = onnxruntime.InferenceSession(dropac.export_onnx(policy, tmp_path / "policy.onnx"))
    np.testing.assert_allclose(model.run(None, {"observation": log.observations})[0], expected, atol=1e-4)


def test_a_gap_differs_from_any_number_however_it_is_written(policy):
    gap = act(policy, income=None)
    assert {act(policy, income=written) for written in (np.nan, "", "NA", pd.NA)} == {gap}
    assert gap not in {act(policy, income=1e9 + number) for number in range(9)}
    assert len({act(policy, town=written) for written in (None, np.nan, "", "n/a")}) == 1


def test_a_new_gap_is_the_median_by_name_and_a_fault_in_an_array(frame, log, policy):
    with pytest.warns(UserWarning, match="'age' had no gaps in training"):
        assert act(policy, age=None) == act(policy, age=frame.age.median())
    row = log.observations[0].copy()
    row[1] = np.nan
    with pytest.raises(dropac.DropacError, match=r"observation\[1\] is nan"):
        policy.predict(row)
    later = dropac.read_log(frame.assign(age=frame.age.where(frame.index > 0)), like=policy)
    assert np.isfinite(policy_values(later, policy.spaces.observations)).all()
    assert "'age' had no gaps" in later.matched_to(log.schema).notes[-1]


def test_dates_beyond_those_of_training_count_as_the_last(policy):
    assert act(policy, joined=date(2024, 2, 1)) == act(policy) != act(policy, joined="2024-02-08")
    assert act(policy, joined="2031-03-03") == act(policy, joined="2059-03-03 14:00")
    with pytest.raises(dropac.DropacError, match="Cannot tell the date '01/02/2024'"):
        act(policy, joined="01/02/2024")


def test_very_many_categories_take_few_features(log, policy):
    assert log.observations.shape[1] == 1 + 1 + 3 + 4 + 1
    assert policy.spaces.observations.size == 1 + 1 + 3 + 4 + 256 + 1
    assert act(policy, shop="s0000") == act(policy, shop="s0001") != act(policy, shop="s1400")


def test_what_a_gap_tells_is_learned_over_several_steps():
    rng = np.random.default_rng(0)
    is_missing = rng.random(2000) < 0.5
    action = rng.uniform(-1, 1, 2000)
    columns = {"obs_0": np.where(is_missing, np.nan, rng.normal(size=2000)), "action": action}
    columns |= {"reward": np.where(is_missing, action, -action), "action_prob": np.full(2000, 0.5)}
    agent = dropac.TD3.from_log(dropac.read_log(columns, time_limit=4), holdout=0, gamma=0.5, **SMALL).learn(1500)
    at_gap, at_median = agent.predict(np.array([[np.nan], [0.0]]))[0].ravel()
    assert at_gap > 0.5 > -0.5 > at_median


def test_an_environment_may_not_have_the_gaps_that_a_log_had():
    log = dropac.read_log(
        {"obs_0": [0, np.nan, 1], "action": [0.5, -1, 1], "reward": [0, 1, 2]}, one_step=True, propensity=0.5
    )
    env = Probe(observe=lambda env: np.float32([np.nan]), observation_space=Box(-1, 1, (1,)))
    with pytest.raises(dropac.DropacError, match=r"observation\[0\] is nan"):
        dropac.TD3.from_log(log, eval_env=env, **SMALL).evaluate(1)
    with pytest.raises(dropac.DropacError, match="nan"):
        dropac.collect("uniform", env, episodes=1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, "2024-02-01")
            for text in ("2024-02-01", "2024/2/1", "1.2.2024", "01/02/24", "01-Feb-24", "01FEB2024")
        ),
        *((text, "2024-02-01") for text in ("February 1, 2024", "Thu, 1st Feb 2024", "1. Feb. 2024")),
        ("1/2/2024 12:30 AM", "2024-02-01T00:30"),
        ("Feb 1, 2024 1:05:07 pm", "2024-02-01T13:05:07"),
        ("2024-02-01T00:30:00+01:00", "2024-01-31T23:30"),
        ("2024-02-01 00:30:00 -0100", "2024-02-01T01:30"),
        *((text, "NaT") for text in ("1.2.10", "2024-02-30", "2024-02", "12 Main 24", "09:30", "20240201")),
    ],
)
def test_spellings_of_dates(text, expected):
    np.testing.assert_array_equal(parse_dates([text], "day-first"), np.array([expected], "datetime64[us]"))
