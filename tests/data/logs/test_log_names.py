"""The names that other libraries give their columns, and columns that only look like observations."""

import numpy as np
import pandas as pd
import pytest

from dropac.data.logs.read import read_log
from dropac.errors import InputError

OBS = np.arange(8.0).reshape(4, 2)
ACTION = np.array([0, 1, 2, 0])
REWARD = np.array([1, 2, 3, 4])
ENDS = np.array([0, 1, 0, 0])
CUT = np.array([0, 0, 0, 1])
PROB = np.array([0.5, 0.25, 0.25, 0.5])
LOGP = np.log(PROB)

LIBRARIES = {
    "D4RL": {"observations": OBS, "next_observations": OBS + 2, "actions": ACTION, "rewards": REWARD}
    | {"terminals": ENDS, "timeouts": CUT, "infos": {"action_log_probs": LOGP}},
    "Tianshou": {"obs": OBS, "obs_next": OBS + 2, "act": ACTION, "rew": REWARD}
    | {"terminated": ENDS, "truncated": CUT, "done": ENDS | CUT, "action_prob": PROB},
    "RLlib": {"obs": OBS, "new_obs": OBS + 2, "actions": ACTION, "rewards": REWARD, "eps_id": [7, 7, 9, 9]}
    | {"t": [0, 1, 0, 1], "terminateds": ENDS, "truncateds": CUT, "action_logp": LOGP, "action_dist_inputs": OBS},
    "ReAgent": {"obs": OBS, "action": ACTION, "reward": REWARD, "mdp_id": [7, 7, 9, 9], "sequence_number": [0, 1, 0, 1]}
    | {"next_obs": OBS + 2, "terminated": ENDS, "truncated": CUT, "action_probability": np.exp(LOGP)},
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_names_of_libraries_for_sequences(library):
    log = read_log(LIBRARIES[library])
    assert (log.values.tolist(), log.next_values.tolist()) == (OBS.tolist(), (OBS + 2).tolist())
    assert (log.actions.tolist(), log.returns().tolist()) == (ACTION.tolist(), [3, 7])
    assert (log.terminated.tolist(), log.truncated.tolist()) == (ENDS.tolist(), CUT.tolist())
    assert log.log_propensities.tolist() == LOGP.tolist()
    assert (log.doubts, log.unfinished) == ((), None)


def test_the_names_of_open_bandit_pipeline():
    feedback = {"n_rounds": 4, "n_actions": 3, "position": None, "action_context": np.eye(3)}
    log = read_log(feedback | {"context": OBS, "action": ACTION, "reward": REWARD, "pscore": PROB}, one_step=True)
    assert (log.values.tolist(), log.actions.tolist()) == (OBS.tolist(), ACTION.tolist())
    assert log.log_propensities.tolist() == LOGP.tolist()


def table(**columns):
    return {"age": [30, 50, 40, 30], "action": ACTION, "reward": REWARD} | columns


def features(log):
    return [column.name for column in log.schema.observation_columns]


@pytest.mark.parametrize("name", ["next_age", "age_next"])
def test_a_next_observation_is_never_a_feature(name):
    log = read_log(table(**{name: [1, 2, 3, 4]}, next_action=ACTION), obs="*", one_step=True)
    assert (features(log), log.next_values.ravel().tolist()) == (["age"], [1, 2, 3, 4])


@pytest.mark.parametrize("name", ["Unnamed: 0", "index", "row_id", "episode"])
def test_an_index_is_a_feature_only_if_it_is_named_in_full(name):
    columns = table(**{name: [5, 1, 9, 3]})
    assert features(read_log(columns, obs="*", one_step=True)) == ["age"]
    assert len(features(read_log(columns, obs=["*", name], one_step=True))) == 2


def test_an_index_is_known_by_its_place_or_its_values_too():
    assert features(read_log(pd.DataFrame(table(user=[5, 1, 9, 3])).set_index("user"), obs="*", one_step=True)) == [
        "age"
    ]
    rows = np.arange(30)
    log = read_log(
        {"customer": 100 + rows, "age": rows % 7, "action": rows % 2, "reward": rows}, obs="*", one_step=True
    )
    assert features(log) == ["age"]
    assert "'customer' counts the rows" in log.notes[0]


def test_a_column_that_may_be_a_propensity_is_asked_about():
    columns = table(logging_prob=PROB)
    log = read_log(columns, obs="*", one_step=True)
    assert (features(log), log.log_propensities) == (["age"], None)
    assert "logging_prob" in log.doubts[0]
    assert read_log(columns, obs="*", one_step=True, columns={"action_prob": ""}).doubts == ()


def test_a_propensity_that_the_user_names_as_an_observation_is_one():
    log = read_log(table(propensity=PROB), obs=["age", "propensity"], one_step=True)
    assert (features(log), log.log_propensities) == (["age", "propensity"], None)


def test_the_chance_of_treatment_is_not_taken_for_the_chance_of_the_action():
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.2, 0.8, 2000)
    treated = rng.random(2000) < chance
    columns = {"obs_0": chance, "action": treated * 1, "reward": chance}
    with pytest.raises(InputError, match="probability of action 1 in every row"):
        read_log(columns | {"propensity_score": chance}, one_step=True)
    taken = np.where(treated, chance, 1 - chance)
    log = read_log(columns | {"propensity_score": taken}, one_step=True)
    assert log.log_propensities.tolist() == np.log(taken).tolist()


def test_only_whole_words_make_an_action_column_a_propensity_or_a_mask():
    columns = dict.fromkeys(("obs", "action_speed", "action_probe_depth", "action_logprob", "action_mask"), PROB)
    log = read_log(columns | {"reward": REWARD}, one_step=True)
    assert log.schema.action_columns == ("action_speed", "action_probe_depth")


def test_a_density_of_one_throughout_is_a_placeholder_unless_the_user_names_it():
    columns = table(action=PROB, propensity=np.ones(4))
    assert read_log(columns, obs="*", one_step=True).log_propensities is None
    named = read_log(columns, obs="*", one_step=True, columns={"action_prob": "propensity"})
    assert named.log_propensities.tolist() == [0] * 4


def test_what_a_bare_pattern_chose_is_listed():
    columns = table(spend=REWARD * 9)
    [note] = read_log(columns, obs=["age", "*"], one_step=True).notes
    assert note.startswith("Observations that a pattern chose: spend.")
    assert read_log(columns, obs=["age", "sp*"], one_step=True).notes == ()


def test_a_row_that_holds_a_whole_batch_is_refused_as_one():
    batches = {"obs": [OBS], "actions": [ACTION], "rewards": [REWARD]}
    with pytest.raises(InputError, match="save one row for each step"):
        read_log(batches, one_step=True)
