"""The reward as a table may hold it, and copies of it among the observations."""

import numpy as np
import pandas as pd
import pytest

from dropac import read_log
from dropac.errors import InputError

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.integers(20, 70, 200), "action": RNG.integers(2, size=200)})
TABLE["reward"] = RNG.normal(50, 10, 200).round(2)
BOUGHT = TABLE.reward > 55


@pytest.mark.parametrize(
    "columns",
    [
        {"twin": TABLE.reward},
        {"twin": (5 - 1.19 * TABLE.reward).round(2)},
        {"twin": TABLE.reward.where(TABLE.age > 25)},
        {"twin": np.where(BOUGHT, "bought", "left"), "reward": BOUGHT},
    ],
)
def test_a_copy_of_the_reward_is_no_observation(columns):
    table = TABLE.assign(**columns)
    with pytest.raises(InputError, match="'twin' is the outcome 'reward' again"):
        read_log(table, obs=["age", "twin"], one_step=True)
    assert read_log(table, obs="*", one_step=True).schema.feature_names == ("age",)
    assert "again" in read_log(table.rename(columns={"twin": "obs_twin"}), one_step=True).doubts[0]


def test_the_reward_itself_is_no_observation():
    with pytest.raises(InputError, match="'reward' is the outcome"):
        read_log(TABLE, obs=["age", "reward"], time_limit=10)


def test_a_good_predictor_of_the_reward_is_an_observation():
    table = TABLE.assign(before=TABLE.reward - 0.5 * TABLE.action)
    table.loc[0, ["age", "before", "reward"]] = 1e9
    assert read_log(table, obs=["age", "before"], one_step=True).schema.n_features == 2
    assert not read_log(TABLE.assign(state=TABLE.reward), obs="state", time_limit=10).doubts


def test_a_reward_of_yes_and_no():
    table = TABLE.assign(reward=np.where(BOUGHT, "Yes", "no"))
    assert np.array_equal(read_log(table, obs="age", one_step=True).rewards, BOUGHT)
    for cell, words in ((None, "Row 3 .* is empty"), ("maybe", "must be a finite number")):
        with pytest.raises(InputError, match=words):
            read_log(table.assign(reward=table.reward.where(table.index != 3, cell)), obs="age", one_step=True)


def test_yes_and_no_are_proposed_as_a_reward_or_an_observation_and_never_as_a_cluster():
    table = TABLE.drop(columns="reward").assign(member=np.where(TABLE.age > 50, "yes", "no"))
    with pytest.raises(InputError) as caught:
        read_log(table.assign(bought=np.where(BOUGHT, "yes", "no")))
    assert caught.value.keywords == {"columns": {"reward": "bought"}, "obs": ["age", "member"], "one_step": True}


@pytest.mark.parametrize(("action", "decoy"), [("steam_valve", "operator"), ("item_id", "user_item_affinity_3")])
def test_the_proposed_action_is_not_a_column_that_only_resembles_one(action, decoy):
    table = TABLE.rename(columns={"action": action}).assign(**{decoy: TABLE.age % 3})
    with pytest.raises(InputError) as caught:
        read_log(table)
    assert caught.value.keywords["columns"] == {"action": action}


def test_a_librarys_step_is_not_proposed_as_an_observation():
    with pytest.raises(InputError) as caught:
        read_log(TABLE.assign(mdp_id=TABLE.index // 10, sequence_number=TABLE.index % 10))
    assert caught.value.keywords == {"obs": ["age"]}


def test_the_proposal_for_a_table_with_next_observations_can_be_read():
    table = TABLE.assign(next_age=TABLE.age + 1, time_diff=1, terminated=True)
    with pytest.raises(InputError) as caught:
        read_log(table)
    assert read_log(table, **caught.value.keywords).values.shape == (200, 1)
