"""Runs that start from a saved policy or from a controller."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from probes import TINY, TINY_FLAGS, same_weights, stored_rows

import dropac
from dropac.ope.candidates import unseen_episodes
from dropac.runs.folder import RunFolder


def test_train_from_a_policy_is_what_load_does(cli):
    dropac.SAC("Pendulum-v1", gamma=0.9, **TINY).learn(100).save("first")
    cli("train --from first --steps 120 --eval-episodes 0 --out second")
    second = dropac.load("second")
    assert second.config.gamma == 0.9 and same_weights(second, dropac.SAC.load("first", seed=0).learn(120))
    assert "would change the saved networks" in cli.error("train --from first --hidden 8")
    assert "The policy is for" in cli.error("train CartPole-v1 --from first")
    assert "no warm-up" in cli.error("train --from first --warmup-policy rigs:damper")


def test_a_run_from_a_policy_never_starts_again_without_it(tmp_path):
    agent = dropac.SAC("Pendulum-v1", **TINY)
    RunFolder(tmp_path).create(replace(agent._run.manifest(), from_policy=True))
    with pytest.raises(dropac.DropacError, match="before it had saved its policy"):
        dropac.resume(tmp_path)


def doses(seed, names=("dose", "x", "y")):
    columns = np.random.default_rng(seed).uniform(-1, 1, (3, 200))
    table = dict(zip(("dose", "x", "y"), columns, strict=True))
    lines = (",".join(str(table[name][row]) for name in names) + ",1" for row in range(200))
    Path(f"{seed}.csv").write_text("\n".join([",".join(names) + ",gain", *lines]))
    return dropac.read_log(f"{seed}.csv", columns={"action": "dose", "reward": "gain"}, obs=["x", "y"], one_step=True)


def test_train_from_a_policy_on_another_log_reads_it_alike_and_remembers_both(cli):
    old, new = doses(0), doses(1, ("y", "dose", "x"))
    dropac.TD3.from_log(old, holdout=0.0, hidden=(8,)).learn(32).save("first")
    cli("train --from first --data 1.csv --steps 32 --out second")
    agent = dropac.resume("second")
    assert agent._run.loop.updates() == 64
    assert stored_rows(agent).observation == pytest.approx(new.values, abs=0.2)
    for log in (old, new):
        with pytest.raises(dropac.DropacError, match="No episode is left"):
            unseen_episodes(log, [agent.policy])
    assert same_weights(agent, dropac.TD3.from_log("1.csv", start="first", seed=0).learn(32))


def test_a_policy_from_an_environment_gets_the_constraint_of_a_log(cli):
    dropac.SAC("Pendulum-v1", **TINY).save("first")
    log = dropac.collect("uniform", "Pendulum-v1", episodes=2)
    dropac.write_log(log, "log.csv")
    cli("train --from first --data log.csv --holdout 0 --steps 32 --out second")
    config, fresh = dropac.load("second").config, dropac.SAC.from_log(log).config
    assert (config.behaviour_weight, config.learning_rate) == (fresh.behaviour_weight, fresh.learning_rate)
    assert config.reward_unit == dropac.load("first").config.reward_unit != fresh.reward_unit
    cli("collect uniform --env CartPole-v1 --out pole.csv")
    assert "continuous" in cli.error("train --from first --data pole.csv")


def test_a_controller_is_named_on_the_command_line_and_again_on_resume(cli):
    cli(f"train Pendulum-v1 --warmup-policy rigs:damper --steps 60 --eval-episodes 0 --out run {TINY_FLAGS}")
    assert "Name it again" in cli.error("resume run --steps 70")
    assert json.loads(cli("resume run --steps 70 --warmup-policy rigs:damper --json"))["runs"][0]["steps"] == 70
    agent = dropac.resume("run", warmup_policy="rigs:damper")
    rows = stored_rows(agent)
    assert 2 * np.tanh(rows.action[:, 0]) == pytest.approx(-0.2 * rows.observation[:, 2], abs=0.11)
    cli(f"train Pendulum-v1 --warmup-policy run --steps 90 --eval-episodes 0 --out next {TINY_FLAGS}")
    rows = stored_rows(dropac.resume("next", warmup_policy="run"))
    assert 2 * np.tanh(rows.action[:50]) == pytest.approx(agent.predict(rows.observation[:50])[0], abs=1e-4)
