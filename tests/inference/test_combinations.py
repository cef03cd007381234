"""`MultiDiscrete` and `MultiBinary` actions."""

import json

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import MultiBinary
from probes import TINY, TINY_FLAGS, Probe
from rigs import Switches

import dropac

SHOWN = np.float32([[0], [1]])


def test_training_predict_and_onnx_with_concatenated_masks(cli):
    words = cli(f"train rigs:Switches --steps 1000 --learning-rate 0.01 --out run {TINY_FLAGS}")
    assert "Success 100%, mean length 1.0 steps, ended early 100%." in words
    policy = dropac.load("run")
    action, _ = policy.predict(SHOWN, action_masks=Switches().action_masks())
    assert action.tolist() == [[2, 0], [2, 1]] and action.dtype == np.int32
    assert policy.q_value(SHOWN, action) == pytest.approx(2, abs=0.2)

    masks = np.array([[1, 0, 0, 0, 1], [0, 0, 1, 1, 0]], bool)
    cli("export run policy.onnx")
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": SHOWN, "action_masks": masks})
    assert exported.tolist() == policy.predict(SHOWN, action_masks=masks)[0].tolist() == [[1, 1], [3, 0]]
    assert policy.predict(SHOWN[0], action_masks=(masks[0, :3], masks[0, 3:]))[0].tolist() == [1, 1]
    with pytest.raises(dropac.DropacError, match="Give 5 booleans"):
        policy.predict(SHOWN, action_masks=[1, 1])


def test_multi_binary_keeps_its_shape_and_an_action_is_the_callers_own():
    agent = dropac.EnergyAC(Probe(action_space=MultiBinary((2, 2))), **TINY).learn(90)
    action, _ = agent.predict(np.zeros(3), action_masks=[0, 1, 1, 0, 1, 0, 0, 1])
    assert action.tolist() == [[1, 0], [0, 1]]
    action[:] = 7
    assert agent.predict(np.zeros(3), action_masks=[0, 1, 1, 0, 1, 0, 0, 1])[0].max() == 1


@pytest.mark.parametrize("file", ["log.csv", "log.parquet"])
def test_from_collect_through_a_file_to_a_policy_that_acts(cli, file):
    cli(f"collect uniform --env rigs:Switches --episodes 400 --out {file}")
    log = dropac.read_log(file)
    assert np.exp(log.log_propensities) == pytest.approx(1 / 4)
    cli(f"train --data {file} --out run")
    assert json.loads(cli("evaluate run --env rigs:Switches --json"))["success_rate"] == 1
    rules = {"policy": "run", "rule": lambda batch: np.column_stack([0 * batch + 2, batch]).astype(int)}
    assert [each.value for each in dropac.ope.evaluate(log, rules).policies] == pytest.approx([2, 2], abs=0.05)
    assert dropac.explain("run", log).actions["parts 2 1"] == pytest.approx(0.5, abs=0.1)
    assert dropac.collect("run", Switches, explore=0.5).available.sum(1).tolist() == [4] * 10


def test_a_log_with_a_column_for_each_part():
    table = {"obs": [0, 1, 2], "action_0": [2, 0, 2], "action_1": [1, 0, 1], "reward": [1, 0, 1]}
    with pytest.raises(dropac.DropacError, match="give --actions discrete"):
        dropac.read_log(table, one_step=True)
    log = dropac.read_log(table, one_step=True, actions="discrete")
    assert (log.schema.action_labels, log.actions.tolist()) == (("parts 0 0", "parts 2 1"), [1, 0, 1])
