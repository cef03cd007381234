"""The vectorised path, which a GPU would take, on the CPU."""

import os
import signal
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from probes import TINY
from workers import job

import dropac
from dropac.config import Config
from dropac.data.replay import RowLayout
from dropac.executors import populations
from dropac.executors.populations import PopulationExecutor, by_program, find_members
from dropac.executors.remote_learner import PopulationServer
from dropac.executors.turns import Turns
from dropac.learner import engine
from dropac.learner.learner import Learner
from dropac.learner.population import Population, block_noise, noise_seed, program_of
from dropac.runs.jobs import Job, finish

CPU = jax.devices("cpu")[0]


def as_populations(jobs, on_progress=lambda index, record: None):
    return PopulationExecutor(jobs, CPU, range(len(jobs))).run(on_progress)


def distance(first, second):
    """The mean, because rounding that flips a ReLU moves a few weights by a whole step of Adam."""
    one, other = (dropac.load(each.folder.path).training["learner"] for each in (first, second))
    return np.abs(np.concatenate([np.ravel(one[name] - other[name]) for name in one if ".params" in name])).mean()


@pytest.fixture
def same_noise(monkeypatch):
    """Gives a run in this process the noise that the device would draw for it in a population."""
    own = engine.sample_indices

    def sample_indices(learner, replay, block):
        return own(learner, replay, block)._replace(noise=block_noise(learner, noise_seed(learner.config), block))

    monkeypatch.setattr(engine, "sample_indices", sample_indices)


def test_each_member_learns_what_it_would_alone(tmp_path, same_noise):
    cases = [
        {"seed": 0},
        {"seed": 1, "noise": "gaussian:3", "learning_rate": 3e-3, "gamma": 0.9, "trace_lambda": 0.5, "buffer_size": 90},
        {"seed": 2, "n_envs": 3, "updates_per_step": 0.5, "tau": 0.1, "steps": 300, "checkpoint_every": 100},
        {"algo": "td3", "exploration_noise": 0.1},
        {"algo": "td3", "exploration_noise": 0.4, "target_policy_noise": 0.1},
        {"env": "CartPole-v1", "rounds": 8, "round_length": 2, "gamma": 0.9},
        {"env": "CartPole-v1", "rounds": 8, "round_length": 2, "kl_weight": 0.3},
    ]
    jobs = [job(tmp_path / f"member-{number}", **case) for number, case in enumerate(cases)]
    outcomes = as_populations(jobs)
    assert [len(group) for group in by_program(find_members(jobs, range(7)))] == [3, 2, 2]
    assert [outcome["steps"] for outcome in outcomes] == [each.goal for each in jobs]
    for number in (1, 2, 4, 6):
        alone = job(tmp_path / f"alone-{number}", **cases[number])
        finish(alone, lambda record: True)
        assert distance(jobs[number], alone) < 5e-4 < 5e-3 < distance(jobs[number], jobs[number - 1])


def test_members_resume_alone_and_together_and_one_fault_stays_its_own(tmp_path, same_noise):
    whole, short = job(tmp_path / "whole", steps=500), job(tmp_path / "short", steps=200)
    finish(whole, lambda record: True)
    finish(short, lambda record: True)
    others = [job(tmp_path / "wild", learning_rate=1e30), job(tmp_path / "broken", "probes:Breaking-v0")]
    unborn = job(tmp_path / "unborn", "probes:Breaking-v0", learning_starts=300)
    outcomes = as_populations([Job(short.folder, 350, short.objects, curve=False), *others, unborn])
    assert outcomes[0]["steps"] == 350
    assert "diverged" in str(outcomes[1]) and all("step 137" in str(outcome) for outcome in outcomes[2:])
    with dropac.resume(short.folder.path) as agent:
        agent.learn(150)
    assert distance(short, whole) < 5e-4


def test_the_device_draws_fresh_normal_noise_for_each_seed_and_block():
    learner = Learner.of(Config.from_options(TINY), RowLayout((0, 0, 0), 4))
    draws = np.array([block_noise(learner, *key).ravel() for key in [(0, 0), (0, 1), (1, 0)]])
    assert np.cov(draws) == pytest.approx(np.eye(3), abs=0.1)


def test_members_of_a_worker_take_turns_in_a_fixed_order():
    turns, order = Turns(), []

    def member(number):
        with turns:
            while len(set(order)) < 3 or min(map(order.count, range(3))) < 10:
                order.append(number)
                turns.pass_on()

    threads = [threading.Thread(target=member, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    all_there = max(map(order.index, range(3)))
    assert all(len(set(order[at : at + 3])) == 3 for at in range(all_there, len(order) - 2))


def test_runs_whose_rows_the_device_cannot_gather_join_no_population(tmp_path):
    cases = [{"history": 2}, {"action_delay": 1}, {"smoothness": 1.0}, {"update_between_episodes": True}]
    cases += [{"env": "rigs:Doors"}, {"env": "rigs:Reach"}, {}, {"env": "rigs:Reach", "hindsight": False}, {}]
    jobs = [job(tmp_path / str(number), **case) for number, case in enumerate(cases)]
    jobs[6] = replace(jobs[6], objects=jobs[6].objects._replace(warmup_policy="rigs:damper"))
    assert [member.job for member in find_members(jobs, range(len(jobs)))] == [7, 8]


def test_a_member_whose_masks_show_late_goes_on_alone(tmp_path):
    late = job(tmp_path, "rigs:Doors", steps=150, env_kwargs={"masks_at_reset": False})
    assert len(find_members([late], [0])) == 1
    assert as_populations([late])[0]["steps"] == 150 and dropac.load(late.folder.path).masked


def test_a_signal_saves_every_member_and_later_waves_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(populations, "_MAX_MEMBERS_PER_WORKER", 2)
    monkeypatch.setattr(populations, "_stepping_cores", lambda: 1)
    jobs, sent = [job(tmp_path / str(seed), steps=50_000, seed=seed) for seed in range(3)], []

    def interrupt(index, record):
        if record["step"] > 150 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        as_populations(jobs, interrupt)
    assert 150 < max(dropac.load(each.folder.path).steps for each in jobs[:2]) < 50_000
    assert not jobs[2].folder.checkpoint.exists()


def test_only_settings_that_shape_the_program_divide_a_population():
    def program(**options):
        return program_of(Config.from_options(options), RowLayout((0, 0, 0), 1))

    assert program() == program(seed=4, noise="gaussian:1", eta=1.0, learning_rate=0.1)
    assert len({program(), program(target="td"), program(hidden=(8,)), program(target_entropy=-1.0)}) == 4


def test_a_member_that_kills_its_worker_costs_the_others_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(populations, "_stepping_cores", lambda: 1)
    crashing = job(tmp_path / "crashing", "workers:Crashing-v0", steps=100, env_kwargs={"folder": str(tmp_path)})
    with pytest.warns(UserWarning, match="died") as caught:
        outcomes = as_populations([crashing, job(tmp_path / "sound", steps=100)])
    assert [outcome["steps"] for outcome in outcomes] == [100, 100]
    assert sum("died" in str(warning.message) for warning in caught) == 2


def test_the_server_does_not_wait_for_a_member_whose_pipe_stays_open():
    server = PopulationServer(Population([Config.from_options(TINY)], RowLayout((0, 0, 0), 1), 10, CPU), [7], 10)
    server.remove(7)
    assert server._gather_requests() == {}
