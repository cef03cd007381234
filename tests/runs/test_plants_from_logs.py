"""Masks and history, from a log through training to `ope`."""

from dataclasses import replace

import numpy as np
import pytest
from probes import TINY
from rigs import Doors, Recall
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import dropac

QUICK = {"hidden": (16, 16), "reward_hidden": (16,), "batch_size": 32, "learning_rate": 5e-3, "tau": 0.1}


def test_targets_from_a_log_leave_out_closed_actions_and_a_saved_buffer_keeps_them(tmp_path):
    log = dropac.collect("uniform", Doors, episodes=100)
    # With nothing to see, only the masks tell that door 2 is open half of the time.
    blind = replace(log, values=0 * log.values, next_values=0 * log.values)
    agent = dropac.EnergyAC.from_log(blind, gamma=0.5, holdout=0.0, **QUICK).learn(1500)
    closed = agent.replay_buffer.replay.closed
    assert agent.policy.masked and (closed[:, 0] == ~log.available).all()
    assert (closed[:-1, 1, 2] == (log.next_values[:-1, 0] == 0) & ~log.terminated[:-1]).all()
    goes_on = 0.5 * 0.75
    assert agent.q_value([0], 0) == pytest.approx(goes_on * 0.55 / (1 - goes_on), abs=0.1)

    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = dropac.EnergyAC.load(agent.save(tmp_path / "policy"))
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert (loaded.replay_buffer.replay.closed == closed).all()


@pytest.fixture(scope="module")
def recalling():
    log = dropac.collect("uniform", Recall, episodes=1500)
    return log, dropac.EnergyAC.from_log(log, history=2, gamma=0.5, **QUICK).learn(1500)


def test_a_history_is_learned_from_a_log_and_scored_on_its_held_out_episodes(recalling):
    _, agent = recalling
    score = agent._run.progress.score(agent._run.loop)
    assert score["beats_clone"] and score["observed_mean"] == pytest.approx(0.5 + 0.25 + 0.125, abs=0.2)


def test_ope_gives_a_history_to_the_policy_and_to_its_q(recalling):
    _, agent = recalling
    log = dropac.collect("uniform", Recall, episodes=1500, seed=1)
    result = dropac.ope.evaluate(log, agent)
    assert result.reliable and result.value == pytest.approx(3, abs=0.05)
    assert result.estimates["dm"].value == pytest.approx(3, abs=0.1)
    fitted = dropac.ope.evaluate(replace(log, log_propensities=None), agent, assume_no_confounding=True)
    assert not fitted.reliable and "reads earlier steps" in fitted.warnings[0]


def test_predict_q_value_and_stable_baselines3_carry_the_state(recalling):
    _, agent = recalling
    assert evaluate_policy(agent, Monitor(Recall()), 10) == (3, 0)
    for bit in (0, 1):
        _, state = agent.predict([bit])
        assert agent.q_value([0], bit, state) - agent.q_value([0], 1 - bit, state) == pytest.approx(1, abs=0.3)
    callback = EvalCallback(Monitor(Recall()), eval_freq=1, verbose=0)
    agent.learn(1, callback, env=Recall)
    assert callback.last_mean_reward == 3


def test_delay_and_smoothness_train_from_a_log_and_ope_scores_them(cli):
    cli("collect rigs:damper --env Pendulum-v1 --eval-time-limit 10 --episodes 20 --explore 0.3 --out log.parquet")
    cli("train --data log.parquet --history 2 --action-delay 2 --smoothness 1 --hidden 8 --steps 32 --out run")
    assert np.isfinite(dropac.ope.evaluate("log.parquet", "run", stochastic=True, updates=50).value)


@pytest.mark.parametrize(
    ("env", "options", "words"), [(Doors, {}, "action masks"), (Recall, {"history": 2}, "with history")]
)
def test_diagnose_refuses_what_it_cannot_examine(tmp_path, env, options, words):
    dropac.EnergyAC(env, out=tmp_path, **TINY | options).learn(90)
    with pytest.raises(dropac.DropacError, match=words):
        dropac.diagnostics.diagnose(tmp_path, env)
