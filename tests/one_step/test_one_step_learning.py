import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from probes import TINY

import dropac
from dropac.ope.cross_fitted import held_out_actions

OFFERS = np.array(["call", "mail", "none"])
OBS = ["Age", "Region", "Spend"]


def rates(table):
    """A call works in the north, and a mail for those who gave no age."""
    return 0.2 + 0.6 * np.column_stack([table.Region == "north", table.Age.isna(), np.full(len(table), 0.3)])


def offers(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    age = np.where(rng.random(rows) < 0.3, np.nan, rng.integers(20, 70, rows))
    region = rng.choice(["north", "south", "east"], rows)
    table = pd.DataFrame({"Age": age, "Region": region, "Spend": rng.normal(size=rows)})
    action = rng.integers(3, size=rows)
    return table.assign(action=OFFERS[action], reward=1 * (rng.random(rows) < rates(table)[np.arange(rows), action]))


def read(table, obs=OBS, **options):
    return dropac.read_log(table, obs=obs, one_step=True, **{"propensity": "uniform"} | options)


def learned(log, **options):
    return dropac.EnergyAC.from_log(log, **options).learn().policy


def exported(policy, path, **inputs):
    return onnxruntime.InferenceSession(dropac.export_onnx(policy, path)).run(None, inputs)[0]


@pytest.fixture(scope="module")
def policy():
    return learned(read(offers()))


def test_it_finds_the_segments_in_categories_and_gaps(policy):
    fresh = offers(seed=1)
    chosen = policy.predict(fresh)[0]
    assert rates(fresh)[chosen[:, None] == OFFERS].mean() > rates(fresh).max(1).mean() - 0.02
    north = {"age": 30, "region": "north", "spend": 0}
    assert [policy.q_value(north, action) for action in ("call", "mail")] == pytest.approx([0.8, 0.2], abs=0.12)


def test_the_file_acts_with_numpy_alone_and_exports(policy, tmp_path):
    log = read(offers(seed=1)).matched_to(policy.spaces.observations.schema)
    assert len(policy.trees.rewards.terms.leaves)
    actions = dropac.load(policy.save(tmp_path / "p")).predict(log.observations)[0]
    assert (exported(policy, tmp_path / "p.onnx", observation=log.observations) == actions).all()
    program = "import dropac, sys; print(dropac.load('p').predict({'age': None, 'region': 'east', 'spend': 0})[0], "
    program += "{'jax', 'lightgbm', 'scipy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "mail set()\n"


def test_a_stored_policy_keeps_opening():
    stored = dropac.load(Path(__file__).with_name("format-4.safetensors"))
    table = {"age": [32, 35, None], "region": ["north", "east", "north"], "spend": [0.364572, 0.294132, 0.028422]}
    assert stored.predict(table)[0].tolist() == ["call", "none", "call"] and len(stored.cross_fit.choices) == 500
    assert stored.q_value(table, ["call"] * 3) == pytest.approx([0.7439, 0.2014, 0.7998], abs=1e-4)


def test_with_nothing_to_find_it_takes_the_best_single_action_net_of_costs():
    table = offers()
    table["reward"] = np.random.default_rng(0).normal(table.Spend + (table.action == "call"))
    policy = learned(read(table))
    assert set(policy.predict(table)[0]) == set(OFFERS[policy.cross_fit.choices]) == {"call"}
    costly = read(table, action_cost={"call": 2, "mail": 0.5, "none": 0})
    assert set(learned(costly).predict(table)[0]) == {"none"}


@pytest.mark.parametrize("effect", [0, 0.3])
def test_a_rare_action_does_not_win_by_luck(effect):
    rng = np.random.default_rng(0)
    action = np.append(rng.integers(2, size=998), [2, 2])
    x = rng.choice([-1, 1], 1000)
    reward = (rng.random(1000) < 0.3 + action * (0.2 + effect * x)) | (action == 2)
    table = pd.DataFrame({"x": x, "action": action, "reward": reward})
    log = read(table.assign(action_prob=np.where(action == 2, 0.002, 0.499)), "x", propensity=None)
    assert set(learned(log).predict(table[x > 0])[0]) == {1}


def test_confounding_is_corrected_and_untried_actions_are_avoided():
    """The drug helps, but mostly went to those who do badly. Above 1 nobody got it."""
    rng = np.random.default_rng(0)
    sick = rng.uniform(-2, 2, 2000)
    drug = rng.random(2000) < np.select([sick > 1, sick > -1], [0, 0.8], 0.2)
    table = pd.DataFrame({"sick": sick, "action": 1 * drug, "reward": rng.normal(drug - 8 * (abs(sick) < 1), 1)})
    assert table.reward[drug].mean() < table.reward[~drug].mean()
    with pytest.warns(UserWarning, match="fitted"):
        policy = learned(read(table, "sick", propensity=None))
    assert policy.predict({"sick": [-1.5, 0, 1.5]})[0].tolist() == [1, 1, 0]


def test_no_rows_reward_reaches_its_own_stored_action_or_its_clusters():
    table = offers().assign(family=np.arange(1500) // 3)
    first = learned(read(table, cluster="family")).cross_fit
    assert (first.folds.reshape(-1, 3) == first.folds[::3, None]).all()
    fold = first.folds == 0
    second = learned(read(table.assign(reward=table.reward ^ (fold & (table.Spend > 0))), cluster="family")).cross_fit
    assert (first.choices == second.choices)[fold].all() and (first.choices != second.choices)[~fold].any()


def test_ope_uses_every_row_and_finds_them_in_any_order(policy):
    table = offers()
    stored = OFFERS[policy.cross_fit.choices]
    result = dropac.ope.evaluate(table, policy, outcome_model="linear")
    assert (result.episodes, result.episodes_left_out, result.verdict) == (1500, 0, "better")
    assert result.value == dropac.ope.evaluate(read(table), stored, outcome_model="linear").value
    order = np.random.default_rng(0).permutation(1500)
    mixed = pd.concat([table.iloc[order].assign(reward=0.5), offers(100, seed=2)])
    found = held_out_actions(read(mixed), policy)
    assert (found.folds == np.append(policy.cross_fit.folds[order], [-1] * 100)).all()
    assert (found.actions == np.append(stored[order], policy.predict(mixed[1500:])[0])).all()
    assert held_out_actions(read(offers(seed=3)), policy) is None


def test_only_open_actions_are_taken(tmp_path):
    table = offers().assign(can_mail=1, can_none=1)
    table["can_call"] = 1 * ((table.action == "call") | (table.index % 2 == 0))
    log = read(table, available="can_*")
    policy = learned(log)
    masks = table[["can_call", "can_mail", "can_none"]].to_numpy(bool)
    assert masks[np.arange(len(table)), policy.cross_fit.choices].all()
    actions = policy.predict(table, action_masks=masks)[0]
    assert set(actions[~masks[:, 0]]) == {"mail", "none"} and "call" in actions
    assert (exported(policy, tmp_path / "p.onnx", observation=log.observations, action_masks=masks) == actions).all()


def test_any_discrete_policy_takes_masks():
    agent = dropac.EnergyAC("CartPole-v1", **TINY)
    batch = np.zeros((50, 4))
    assert agent.predict(batch[0], action_masks=[False, True])[0] == 1
    assert not agent.predict(batch, deterministic=False, action_masks=[1, 0])[0].any()
    for masks, words in (([0, 0], "no action open"), ([1, 0, 1], "shape"), ([2, 0], "true and false")):
        with pytest.raises(dropac.DropacError, match=words):
            agent.predict(batch, action_masks=masks)


@pytest.mark.parametrize(("name", "slope"), [("SAC", 30), ("TD3", 0)])
def test_a_continuous_action_follows_the_signal_and_not_the_noise(name, slope, tmp_path):
    rng = np.random.default_rng(0)
    x, dose = rng.uniform(-1, 1, (1000, 3)), rng.uniform(0, 100, 1000)
    reward = rng.normal(x[:, 1] - ((dose - 50 - slope * x[:, 0]) / 30) ** 2, 0.5)
    log = dropac.read_log({"obs": x, "action": dose, "reward": reward}, one_step=True)
    policy = getattr(dropac, name).from_log(log).learn().policy
    doses = policy.predict(x)[0]
    assert np.abs(doses[:, 0] - 50 - slope * x[:, 0]).mean() < 6 and (np.ptp(doses) > 0) == bool(slope)
    assert exported(policy, tmp_path / "p.onnx", observation=np.float32(x)) == pytest.approx(doses, abs=0.01)
    assert policy.q_value([0, 0, 0], [50]) > policy.q_value([0, 0, 0], [95]) + 1


@pytest.mark.parametrize("tablet", [0.01, 4.5])
def test_a_dose_stays_near_those_that_were_tried_for_such_a_patient(tablet):
    rng = np.random.default_rng(0)
    weight = rng.normal(70, 10, 1000)
    dose = tablet * np.round(rng.normal(weight, 2) / tablet)
    table = pd.DataFrame({"weight": weight, "action": dose})
    table["reward"] = rng.normal(0.3 * weight - ((dose - weight - 2) / 4) ** 2, 0.3)
    policy = learned(read(table, "weight", propensity=None))
    for doses in (policy.predict(table)[0], policy.cross_fit.choices):
        assert np.abs(doses[:, 0] - weight - 2).mean() < 1 + tablet / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("column", "rows", "fault"), [("reward", 1, 1e6), ("reward", 30, -9999), ("x", 1, 1e6), ("x", 30, -9999)]
)
def test_a_wild_cell_or_a_mark_for_a_gap_does_not_spoil_the_rest(column, rows, fault):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=600), "action": rng.integers(2, size=600)})
    table["reward"] = rng.normal(1000 * (fault > 0 and column == "x") + (table.action == (table.x > 0)), 0.5)
    table.loc[: rows - 1, column] = fault
    assert learned(read(table, "x")).predict({"x": [-1, -0.3, 0.3, 1]})[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("rows", [2, 9])
def test_a_tiny_log_with_one_reward_gives_a_policy(rows):
    table = pd.DataFrame({"x": 1.0, "action": np.arange(rows) % 2, "reward": 3.0})
    assert learned(read(table, "x")).q_value([1.0], 0) == pytest.approx(3, abs=0.01)


def test_the_run_folder_opens_resumes_and_is_never_overwritten(cli):
    offers(300).to_csv("offers.csv", index=False)
    train = "train --data offers.csv --one-step --obs age region --propensity uniform --out run"
    result = json.loads(cli(f"{train} --seeds 0 1 --holdout 0.1 --json"))
    assert len(dropac.load("run/seed-1").cross_fit.folds) == 270
    saved = Path("run/seed-0/policy.safetensors").read_bytes()
    Path("run/seed-0/summary.json").unlink()
    assert json.loads(cli("resume run --steps 500 --json")) == result and Path("run/seed-0/summary.json").exists()
    with pytest.warns(UserWarning, match="stopped learning by itself"):
        assert dropac.resume("run/seed-0").learn(500).predict({"age": 30, "region": "east"})[0] in OFFERS
    assert "already exists" in cli.error(train) and "--steps" in cli.error("diagnose run/seed-0")
    assert "no networks" in cli.error("resume run --online --env CartPole-v1 --steps 9")
    with pytest.raises(dropac.DropacError, match="no networks"):
        dropac.EnergyAC.load("run/seed-0", env="CartPole-v1")
    assert Path("run/seed-0/policy.safetensors").read_bytes() == saved


def test_a_number_of_steps_trains_the_actor_critic():
    agent = dropac.EnergyAC.from_log(read(offers(60), "Region"), seed=None)
    seed = agent.config.seed
    with pytest.warns(UserWarning, match="stops by itself"):
        agent.learn(32)
    assert (agent.num_timesteps, agent.policy.trees, agent.config.seed) == (32, None, seed)


def test_a_single_action_has_the_value_of_that_constant():
    table = offers()
    table["reward"] = np.random.default_rng(0).normal(table.Spend + (table.action == "call"))
    own, constant = dropac.ope.evaluate(table, [learned(read(table)), "constant:call"], outcome_model="linear").policies
    assert (own.value, own.interval) == (constant.value, constant.interval)


def test_a_false_trial_does_not_teach_an_action_where_it_was_never_tried():
    table = offers()
    table["action"] = np.where(table.Spend > 0, "call", "none")
    table["reward"] = 5 * (table.Spend > 0) + table.index % 2
    with pytest.warns(UserWarning, match="'spend' predicts the action"):
        assert learned(read(table)).predict({"age": 30, "region": "east", "spend": -1})[0] == "none"


def test_new_rows_reach_predict_and_onnx_in_any_form(policy, tmp_path):
    import polars as pl

    new = offers(200, seed=1)[OBS].replace("east", "west")
    with pytest.warns(UserWarning, match="never saw 'west'"):
        actions = policy.predict(new)[0]
        for form in (new, new.to_dict("records"), pl.from_pandas(new).lazy()):
            assert (policy.predict(form)[0] == actions).all()
            assert (exported(policy, tmp_path / "p.onnx", **dropac.onnx_inputs(policy, form)) == actions).all()
    with pytest.raises(dropac.DropacError, match="onnx_inputs"):
        dropac.read_log(new, like=policy)


def test_a_log_read_like_a_policy_has_its_one_hot_columns(policy):
    table = offers(200, seed=1)
    fewer = table[table.Region != "east"]
    features = dropac.onnx_inputs(policy, fewer)["observation"]
    np.testing.assert_array_equal(dropac.read_log(fewer, like=policy).observations, features)
    other = dropac.read_log(table.replace("east", "west"), like=policy)
    assert other.schema.observation_columns[1].categories == ("east", "north", "south", "west")
