import json
import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode
from probes import TINY, TINY_FLAGS, Probe, same_weights, stored_rows

import dropac
from dropac.envs.source import opened
from dropac.inference.archive import read_archive, write_archive
from dropac.runs.folder import RunFolder
from dropac.runs.run import Run
from dropac.training.rollouts import Episodes

FAMILIES = ("gymnasium.envs.classic_control", "gymnasium.envs.mujoco")
TASKS = [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith(FAMILIES)]
TRAIN = f"train Pendulum-v1 --noise autocorrelated:1 --eval-every 1500 --eval-episodes 1 {TINY_FLAGS}"


def assert_same_run(first, second):
    for name in ("metrics.jsonl", "policy.safetensors", "best.safetensors"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.005)


@pytest.mark.parametrize("task", [task for task in TASKS if task != "Pusher-v4"])
def test_every_task_is_restored_to_the_bit(task, tmp_path):
    """Gymnasium itself refuses Pusher-v4 with current MuJoCo."""
    options = ({"max_episode_steps": 40}, "autocorrelated:1")
    with opened(task, *options) as stepper, opened(task, *options) as fresh:
        stepper.action_space.seed(0)
        actions = [np.array([stepper.action_space.sample()]) for _ in range(100)]
        original, restored = Episodes(stepper, "training"), Episodes(fresh, "training")
        original.begin(1, 0)
        for step, action in enumerate(actions):
            if step in (23, 40, 57):
                write_archive(tmp_path / "state", "checkpoint", {"episodes": original.to_tree()})
                with read_archive(tmp_path / "state", "checkpoint") as tree:
                    assert restored.restore(tree["episodes"])
            ended = original.step(action, step)
            if step >= 23:
                assert restored.step(action, step) == ended
                assert restored.running == original.running
                assert np.array_equal(fresh.values, stepper.values)


def vector(mode):
    wrappers = [gym.wrappers.NormalizeObservation, lambda env: gym.wrappers.FrameStackObservation(env, 2)]
    options = {"vector_kwargs": {"autoreset_mode": mode}, "wrappers": wrappers, "max_episode_steps": 30}
    return lambda: gym.make_vec("Pendulum-v1", 2, "sync", **options)


@pytest.mark.parametrize(
    ("name", "env", "options"),
    [
        ("SAC", "Hopper-v5", {"noise": "gaussian:3", "buffer_size": 100}),
        ("TD3", "Pendulum-v1", {"target": "dr-separate", "n_envs": 2, "schedule": "cosine:300"}),
        ("EnergyAC", "CartPole-v1", {"updates_per_step": 0.7}),
        ("DDPG", vector(AutoresetMode.NEXT_STEP), {}),
    ],
)
def test_stopping_at_any_step_changes_nothing(name, env, options, tmp_path, monkeypatch):
    options = TINY | {"seed": 0, "eval_every": 100, "eval_episodes": 1, "log_every": 70} | options
    getattr(dropac, name)(env, out=tmp_path / "whole", **options).learn(330)
    agent = getattr(dropac, name)(env, out=tmp_path / "parts", **options)
    for stop in (20, 60, 114, 200, 330):
        # Unlike the end of `learn`, an interruption does not let the policy of that step compete for `best`.
        with monkeypatch.context() as patch:
            if stop < 330:
                patch.setattr(Run, "finish", lambda run: None)
            agent.learn(stop - agent.num_timesteps)
        agent = dropac.resume(tmp_path / "parts", env=None if isinstance(env, str) else env)
    assert_same_run(tmp_path / "whole/seed-0", tmp_path / "parts/seed-0")


def test_a_run_survives_being_killed(cli):
    cli(f"{TRAIN} --steps 7000 --checkpoint-every 100 --out whole")
    checkpoint, metrics = Path("killed/seed-0/checkpoint.safetensors"), Path("killed/seed-0/metrics.jsonl")
    command = f"{TRAIN} --steps 7000 --checkpoint-every 100 --out killed"
    for number, code, lines in ((signal.SIGKILL, -9, 2), (signal.SIGINT, 130, 7), (signal.SIGTERM, 143, 12)):
        process, command = cli.start(command), "resume killed"
        wait_for(lambda: checkpoint.exists() and metrics.read_text().count("\n") > lines, process)  # noqa: B023
        if number == signal.SIGINT:
            assert "Another process is writing" in cli.error("resume killed")
        process.send_signal(number)
        _, errors = process.communicate()
        assert process.returncode == code and "Traceback" not in errors
        assert number == signal.SIGKILL or "dropac resume killed" in errors

    process = cli.start("resume killed")
    wait_for(checkpoint.with_name(".checkpoint.safetensors.partial").exists, process)
    process.kill()
    process.communicate()
    cli("resume killed")
    assert_same_run("whole/seed-0", "killed/seed-0")
    assert {path.name for path in Path("killed/seed-0").glob(".*")} <= {".lock"}
    assert checkpoint.stat().st_mode == metrics.stat().st_mode


def test_a_signal_saves_the_very_step(tmp_path):
    def interrupt(env):
        if env.steps == 77:
            os.kill(os.getpid(), signal.SIGINT)
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        dropac.SAC(Probe(interrupt), out=tmp_path, **TINY).learn(500)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    env = Probe()
    with pytest.warns(UserWarning, match="step 78 starts a new episode"):
        agent = dropac.resume(tmp_path, env=env)
    assert (agent.num_timesteps, env.steps, env.resets) == (77, 0, 0)
    assert agent.learn().num_timesteps == 500 and env.steps == 423


def test_seeds_run_side_by_side_and_stop_with_their_parent(cli):
    process = cli.start(f"{TRAIN} --steps 2000 --seeds 0 1 2 --out many")
    metrics = Path("many/seed-0/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    assert all(not worker.is_running() or worker.status() == "zombie" for worker in psutil.wait_procs(workers, 5)[1])
    result = json.loads(cli("resume many --json"))
    assert [(run["seed"], run["steps"]) for run in result["runs"]] == [(0, 2000), (1, 2000), (2, 2000)]
    cli(f"{TRAIN} --steps 2000 --seed 2 --out alone")
    assert_same_run("many/seed-2", "alone/seed-2")
    assert "holds 3 policies" in cli.error("evaluate many")


def test_a_second_interrupt_ends_seeds_whose_environment_hangs(cli):
    process = cli.start(f"train probes:hanging --steps 500 --seeds 0 1 --out many {TINY_FLAGS}")
    wait_for(Path("hung").exists, process)
    workers = psutil.Process(process.pid).children()
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
    assert "dropac resume many" in process.communicate(timeout=60)[1]
    assert all(not worker.is_running() or worker.status() == "zombie" for worker in psutil.wait_procs(workers, 5)[1])


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli):
    cli(f"{TRAIN} --steps 300 --out run")
    before = Path("run/seed-0/checkpoint.safetensors").read_bytes()
    process = cli.start("resume run --steps 1000")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(before), len(before)))
    _, errors = process.communicate()
    assert process.returncode == 1 and "Could not write" in errors and "Traceback" not in errors
    assert Path("run/seed-0/checkpoint.safetensors").read_bytes() == before
    cli("resume run")
    uninterrupted = dropac.SAC("Pendulum-v1", noise="autocorrelated:1", **TINY | {"seed": 0}).learn(1000)
    assert same_weights(dropac.load("run"), uninterrupted)


def test_a_stale_agent_cannot_write_over_a_newer_run(tmp_path):
    stale = dropac.SAC("Pendulum-v1", out=tmp_path, **TINY).learn(10)
    dropac.resume(tmp_path).learn(10)
    with pytest.raises(dropac.DropacError, match="Another agent"):
        stale.learn(10)
    with pytest.raises(dropac.DropacError, match="keeps its gamma"):
        dropac.resume(tmp_path, gamma=0.5)


def test_the_best_policy_is_chosen_on_observed_rewards(tmp_path):
    """The clean return rises, and so the observed one falls."""
    eval_env = Probe(lambda env: float(env.steps))
    dropac.SAC(Probe(), eval_env=eval_env, noise="sign-flip:1", eval_every=20, out=tmp_path, **TINY).learn(100)
    (folder,) = RunFolder.found_in(tmp_path)
    assert (dropac.load(folder.best).steps, dropac.load(folder.policy).steps) == (20, 100)


@pytest.mark.parametrize(
    ("version", "settings"), [(1, (0, 1, 1, -0.5)), (2, (2, 1, 1, -0.5)), (3, (2, 4, 0.004, 0)), (4, (2, 4, 0.004, 0))]
)
def test_a_run_of_each_format_goes_on_with_its_own_settings(version, settings, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"format-{version}", tmp_path / "run")
    agent = dropac.resume(run)
    for config in (agent.config, dropac.load(run).config):
        assert (config.reward_decay, config.reward_unit, config.policy_tau, config.action_entropy) == settings
        assert not config.reward_pruning
    assert agent.num_timesteps == 250 and same_weights(agent, dropac.load(run))
    agent.learn(150)
    episodes = [json.loads(line) for line in (run / "seed-0/metrics.jsonl").read_text().splitlines()]
    assert [(episode["step"], episode["length"]) for episode in episodes] == [(200, 200), (400, 200)]


def test_a_run_of_format_3_that_went_online_from_a_log_keeps_its_pace_and_its_log(tmp_path):
    """It made 70 updates on 200 logged rows, and then took 30 steps at half an update each."""
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-3-gone-online", tmp_path / "run")
    history = (run / "seed-0/metrics.jsonl").read_bytes()
    agent = dropac.resume(run).learn(200)
    folder = RunFolder(run / "seed-0")
    assert [(record["step"], record["updates"]) for record in folder.records("train")] == [
        (100, 64),
        (200, 128),
        (300, 160),
    ]
    assert [(record["step"], record["length"]) for record in folder.records("episode")] == [(270, 200)]
    assert (stored_rows(agent).constraint.ravel() > 0).tolist() == [True] * 200 + [False] * 230
    assert folder.metrics.read_bytes().startswith(history)


@pytest.mark.parametrize("storable", [True, False])
def test_an_environments_own_state_is_restored_or_left_out(storable, tmp_path):
    class Own(Probe):
        def checkpoint_state(self):
            rng = np.random.Generator(np.random.MT19937(1))
            return {(0, 1): self.age, "rng": rng, "more": None if storable else {1}}

        def restore_checkpoint_state(self, state):
            self.age, self.drawn = state[0, 1], state["rng"].random()

    with nullcontext() if storable else pytest.warns(UserWarning, match="new episode"):
        dropac.SAC(Own(), out=tmp_path, **TINY).learn(3)
        agent = dropac.resume(tmp_path, env=(env := Own()))
    assert (agent.num_timesteps, env.age) == (3, 3 * storable)
    assert not storable or env.drawn == np.random.Generator(np.random.MT19937(1)).random()
