"""Every stop saves, no command replaces a file, and no state of a run folder is a dead end."""

import gc
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from probes import TINY, TINY_FLAGS, Probe, aiming, counting, same_weights

import dropac
from dropac.runs.folder import RunFolder
from dropac.runs.run import Run
from dropac.runs.signals import stop_on_signals

SEEDED = TINY | {"seed": 0}
OPTIONS = SEEDED | {"eval_every": 200, "eval_episodes": 1, "eval_time_limit": 5, "log_every": 100}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    for seed in (0, 1):
        dropac.SAC("Pendulum-v1", out=out, **OPTIONS | {"seed": seed}).learn(400)
    return out


@pytest.fixture
def run(finished, cli):
    """Seed 0 of a finished run, in `run/`."""
    return RunFolder(shutil.copytree(finished / "seed-0", Path("run/seed-0")))


def at_step(step, action):
    """An environment that calls `action` during that step."""
    return Probe(lambda env: float(env.steps == step and bool(action())))


def fail():
    raise TimeoutError


def steps_in(folder, kind="episode"):
    return [record["step"] for record in RunFolder(Path(folder)).records(kind)]


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_an_exception_in_the_environment_saves_every_earlier_step(tmp_path):
    with pytest.raises(TimeoutError) as caught:
        dropac.SAC(at_step(137, fail), out=tmp_path, **SEEDED).learn(500)
    assert "training step 137" in caught.value.__notes__[0] and "saved at step 136" in caught.value.__notes__[1]
    assert same_weights(dropac.load(tmp_path), dropac.SAC(at_step(0, fail), **SEEDED).learn(136))
    assert dropac.resume(tmp_path, env=(env := Probe())).learn().num_timesteps == 500 and env.steps == 364


def test_an_exception_in_a_callback_loses_no_record(finished, tmp_path):
    agent = dropac.SAC("Pendulum-v1", out=tmp_path, **OPTIONS)
    with pytest.raises(TimeoutError):
        agent.learn(400, callback=lambda record: record["kind"] != "episode" or fail())
    assert dropac.load(tmp_path).steps == 200
    dropac.resume(tmp_path).learn()
    assert (tmp_path / "seed-0/metrics.jsonl").read_bytes() == (finished / "seed-0/metrics.jsonl").read_bytes()


def test_the_command_line_names_the_exception_the_step_and_the_save(cli):
    Path("rig.py").write_text("from probes import Probe\ndef Rig():\n    return Probe(lambda env: 1 / (9 - env.steps))")
    said = cli.error(f"train rig:Rig --out run {TINY_FLAGS}")
    assert all(words in said for words in ("ZeroDivisionError", "rig.py", "training step 9.", "saved at step 8"))


def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path):
    with pytest.raises(dropac.DropacError, match="diverged"):
        dropac.SAC(counting(), out=tmp_path, learning_rate=1e9, checkpoint_every=60, **SEEDED).learn(500)
    assert dropac.load(tmp_path).steps == 60


@pytest.mark.parametrize(("handler", "steps"), [(signal.SIG_DFL, 20), (signal.SIG_IGN, 30)], ids=["terminal", "nohup"])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(handler, steps, tmp_path):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        dropac.SAC(at_step(20, lambda: signal.raise_signal(signal.SIGHUP)), out=tmp_path, **SEEDED).learn(30)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGHUP
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert dropac.load(tmp_path).steps == steps


def test_a_second_sigterm_saves_and_leaves_an_environment_that_hangs(tmp_path):
    def hang():
        for _ in range(100):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)

    with pytest.raises(SystemExit, match="143"):
        dropac.SAC(at_step(20, hang), out=tmp_path, **SEEDED).learn(30)
    assert dropac.load(tmp_path).steps == 19


def test_ctrl_c_during_garbage_collection_is_not_swallowed():
    def interrupt_once(phase, info):
        gc.callbacks.remove(interrupt_once)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), stop_on_signals():
        gc.callbacks.append(interrupt_once)
        gc.collect(0)
        threading.Event().wait(30)


def test_ctrl_c_while_seeds_are_set_up_leaves_them_all_to_resume(cli, monkeypatch):
    Path("log.csv").write_text("obs_0,action,reward,action_prob\n" + "1,0,0,0.5\n1,1,1,0.5\n" * 20)
    train = "train --data log.csv --one-step --holdout 0 --steps 5 --out run --hidden 4 --target td"
    record_into = Run.record_into
    with monkeypatch.context() as patch:
        patch.setattr(Run, "record_into", lambda *given: (record_into(*given), signal.raise_signal(signal.SIGINT)))
        patch.setattr("dropac.runs.signals._ECHO_SECONDS", np.inf)
        assert "dropac resume run" in cli.error(f"{train} --seeds 0 1 2")
    assert [dropac.resume(f"run/seed-{seed}").config.seed for seed in range(3)] == [0, 1, 2]

    # SIGKILL at that point would leave only the last seed's manifest.
    for file in {*Path("run/seed-2").iterdir()} - {Path("run/seed-2/config.json")}:
        file.unlink()
    assert "--seeds 2 --out run" in cli.error("resume run/seed-2")
    assert json.loads(cli(f"{train} --seeds 2 --json"))["runs"][0]["steps"] == 5


def test_a_run_copied_without_its_weights_keeps_its_history(run, cli):
    before = run.metrics.read_bytes()
    for file in run.path.glob("*.safetensors"):
        file.unlink()
    assert "checkpoint.safetensors is missing" in cli.error("resume run --steps 100")
    assert run.metrics.read_bytes() == before


def test_records_after_the_checkpoint_are_set_aside(run, cli):
    before, early = run.metrics.read_bytes(), run.checkpoint.read_bytes()
    cli("resume run --steps 600")
    longer = run.metrics.read_bytes()
    run.checkpoint.write_bytes(early)
    cli("resume run --steps 400")
    assert run.metrics.read_bytes() == before
    assert before + (run.path / "set-aside/metrics.jsonl.old").read_bytes() == longer


def test_windows_line_ends_in_the_history_change_nothing(run, cli):
    before = run.metrics.read_bytes()
    for file in (run.metrics, run.timing, run.manifest_file):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    cli("resume run --steps 600")
    assert run.metrics.read_bytes().startswith(before) and steps_in(run.path) == [200, 400, 600]


def test_a_cut_history_keeps_its_whole_lines(run):
    os.truncate(run.metrics, run.metrics.read_bytes().index(b'{"kind": "episode", "step": 400') + 35)
    with pytest.warns(UserWarning, match="metrics.jsonl has lost records"):
        dropac.resume("run").learn(200)
    assert steps_in(run.path) == [200, 600] and all(map(strictly, run.metrics.read_text().splitlines()))


@pytest.mark.parametrize("name", ["best.safetensors", "policy.safetensors", "config.json"])
def test_a_cut_file_is_set_aside_and_written_again(run, name):
    os.truncate(run.path / name, 100)
    with pytest.warns(UserWarning, match=name):
        dropac.resume("run").learn(10)
    assert (run.path / f"set-aside/{name}.old").stat().st_size == 100
    assert (dropac.load(run.best).config.seed, dropac.load(run.policy).steps, run.manifest().steps) == (0, 410, 410)


def test_a_seed_that_lost_its_manifest_is_not_passed_over(run):
    before = run.manifest()
    run.manifest_file.unlink()
    with pytest.warns(UserWarning, match="restored from the checkpoint"):
        assert dropac.resume("run").num_timesteps == 400
    assert run.manifest() == before


def test_another_seeds_best_policy_is_set_aside(run, finished):
    shutil.copy(finished / "seed-1/best.safetensors", run.path)
    with pytest.warns(UserWarning, match="another seed"):
        dropac.resume("run").learn(10)
    assert [dropac.load(path).config.seed for path in (run.best, run.path / "set-aside/best.safetensors.old")] == [0, 1]


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "config.json", "metrics.jsonl"])
def test_another_seeds_file_is_refused_by_name(run, finished, cli, name):
    shutil.copy(finished / "seed-1" / name, run.path)
    before = {file: file.read_bytes() for file in run.path.glob("[!.]*")}
    said = cli.error("resume run --steps 600")
    assert name in said and "another run" in said
    assert before == {file: file.read_bytes() for file in run.path.glob("[!.]*")}


def test_a_copied_seed_is_not_counted_twice(run, cli):
    shutil.copytree(run.path, "run/seed-1")
    assert "both have seed 0" in cli.error("resume run")


def test_an_empty_seed_folder_is_used_and_one_with_the_users_files_is_not(cli):
    for seed, name in enumerate(("._config.json", "notes.txt")):
        Path(f"run/seed-{seed}").mkdir(parents=True)
        Path(f"run/seed-{seed}/{name}").write_text("mine")
    assert "holds notes.txt" in cli.error("train probes:aiming --seed 1 --out run")
    assert "step 1," in cli.error(f"train probes:breaking --env-kwargs at=1 --out run {TINY_FLAGS}")
    cli(f"train probes:aiming --steps 10 --out run {TINY_FLAGS}")
    assert dropac.load("run").steps == 10 and Path("run/seed-0/._config.json").read_text() == "mine"


def test_the_users_files_are_never_replaced(run, finished, cli, monkeypatch):
    mine = [Path(name) for name in ("walk.gif", "policy.onnx", "run/curve.png")]
    for file in mine:
        file.write_text("mine")
    assert "already exists" in cli.error("evaluate run --video walk.gif")
    assert "already exists" in cli.error("export run policy.onnx")
    shutil.copytree(finished / "seed-1", "run/seed-1")
    monkeypatch.setattr("dropac.executors.ProcessExecutor.run", lambda *_: summaries_of("run"))
    assert [json.loads(cli("resume run --json"))["curve"] for _ in range(2)] == ["run/curve-2.png"] * 2
    assert [file.read_text() for file in mine] == ["mine"] * 3


def summaries_of(out):
    return [json.loads(folder.summary.read_text()) | {"policy": ""} for folder in RunFolder.found_in(Path(out))]


def test_tensorboard_events_written_in_the_same_second_are_all_kept(tmp_path):
    agent = dropac.SAC(Probe(), out=tmp_path, tensorboard=True, **SEEDED)
    for _ in range(3):
        agent.learn(5)
    assert [b"episode/length" in file.read_bytes() for file in tmp_path.glob("seed-*/tensorboard/*")] == [True] * 3


@pytest.mark.filterwarnings("ignore:.*clean return is unknown")
def test_every_file_is_strict_json(tmp_path):
    class Unknown(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"clean_reward": np.nan}

    options = SEEDED | {"ratio_cap": np.inf, "eval_every": 50}
    dropac.SAC(lambda: Unknown(Probe()), out=tmp_path, **options).learn(100)
    folder = RunFolder(tmp_path / "seed-0")
    records = [*map(strictly, folder.metrics.read_text().splitlines())]
    assert (records[0]["clean_return"], records[0]["observed_return"]) == (None, 5)
    assert strictly(folder.summary.read_text())["mean"] is None and strictly(folder.manifest_file.read_text())
    assert folder.manifest().config.ratio_cap == np.inf


@pytest.mark.parametrize("evaluated", [True, False])
def test_the_last_policy_competes_for_best(evaluated, tmp_path):
    """Returns rise with every step, and the last step is between two periodic evaluations."""
    eval_env = counting() if evaluated else None
    dropac.SAC(counting(), eval_env=eval_env, eval_every=20, out=tmp_path, **SEEDED).learn(50)
    assert steps_in(tmp_path / "seed-0", "eval") == [20, 40]
    assert dropac.load(tmp_path / "seed-0/best.safetensors").steps == 50


def test_a_best_policy_that_later_scores_cannot_be_compared_with_is_set_aside(run):
    """Longer episodes of Pendulum always score lower."""
    earlier = run.best.read_bytes()
    dropac.resume("run", eval_time_limit=200).learn(10)
    assert dropac.load(run.best).steps == 410 and (run.path / "set-aside/best.safetensors.old").read_bytes() == earlier


def test_python_and_the_command_line_finish_a_run_alike(run, cli):
    copy = RunFolder(shutil.copytree(run.path, Path("copy/seed-0")))
    cli("resume run --steps 410")
    dropac.resume("copy").learn(10)
    first, second = (json.loads(folder.summary.read_text()) for folder in (run, copy))
    assert len(first["returns"]) == 10 and (first["steps"], first["mean"]) == (second["steps"], second["mean"])


def test_with_evaluation_turned_off_python_makes_no_second_environment(tmp_path):
    made = []
    dropac.SAC(lambda: made.append(Probe()) or made[-1], eval_every=0, out=tmp_path, **SEEDED).learn(10)
    assert [env.steps for env in made] == [10]


def test_a_bare_id_is_stored_with_its_version(cli):
    cli(f"train Pendulum --env-kwargs max_episode_steps=3 --steps 10 --out run {TINY_FLAGS}")
    assert RunFolder(Path("run/seed-0")).manifest().env == dropac.load("run").env_id == "Pendulum-v1"
    assert json.loads(cli("evaluate run --env Pendulum --episodes 1 --json"))["lengths"] == [3]


def test_an_evaluation_monitor_keeps_every_episode(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    log = tmp_path / "eval.monitor.csv"
    with dropac.SAC(aiming(), eval_env=lambda: Monitor(aiming(), str(log)), eval_every=10, **SEEDED) as agent:
        agent.learn(30)
    assert len(log.read_text().splitlines()) == 2 + 3 * 5


def test_short_learns_play_final_episodes_only_after_a_periodic_evaluation(tmp_path):
    from dropac.studies.report.runs import find_runs

    judge = Probe()
    agent = dropac.SAC(Probe(), eval_env=judge, eval_every=50, eval_episodes=1, out=tmp_path, **SEEDED)
    played = [agent.learn(20) and judge.steps for _ in range(4)]
    assert played == [0, 0, 5 * 11, 5 * 11]
    summary = RunFolder(tmp_path / "seed-0").read_summary()
    assert (summary["steps"], summary["score_step"], len(summary["returns"])) == (80, 60, 10)
    assert find_runs([tmp_path])[0][0].evaluation is None


def test_a_short_learn_plays_no_episode_of_an_environment_that_never_ends(tmp_path):
    made = []
    dropac.SAC(lambda: made.append(Probe(length=np.inf)) or made[-1], out=tmp_path, **SEEDED).learn(10)
    assert sum(env.steps for env in made) == 10


@pytest.mark.filterwarnings("ignore:.*starts a new episode")
def test_python_brings_the_final_score_of_a_short_run_up_to_date(cli):
    cli(f"train probes:aiming --steps 10 --out run {TINY_FLAGS}")
    dropac.resume("run", env=aiming).learn(5)
    assert RunFolder(Path("run/seed-0")).read_summary()["score_step"] == 15


def test_an_environment_is_not_asked_for_its_state_before_its_first_reset():
    class Late(gym.Wrapper):
        def reset(self, **given):
            self.position = 0
            return super().reset(**given)

        def checkpoint_state(self):
            return {"position": self.position}

        def restore_checkpoint_state(self, state):
            self.position = state["position"]

    assert dropac.SAC(Late(gym.make("Pendulum-v1")), **SEEDED).learn(0).learn(5).num_timesteps == 5


def test_runs_that_differ_in_more_than_their_seed_are_not_pooled(run, cli, monkeypatch):
    dropac.SAC("Pendulum-v1", out="run", **OPTIONS | {"seed": 1, "noise": "gaussian:1"}).learn(400)
    monkeypatch.setattr("dropac.executors.ProcessExecutor.run", lambda *_: summaries_of("run"))
    result = json.loads(cli("resume run --json"))
    assert (result["mean"], result["curve"]) == (None, None) and all(each["mean"] < 0 for each in result["runs"])


def test_an_environment_that_exits_with_status_0_is_no_success(cli):
    Path("quits.py").write_text("import sys, probes\ndef Rig():\n    return probes.Probe(lambda env: sys.exit())")
    said = cli.error(f"train quits:Rig --eval-env probes:Probe --out run(1) {TINY_FLAGS}")
    assert "sys.exit()" in said and "dropac resume 'run(1)' --env quits:Rig --eval-env probes:Probe" in said


def test_no_option_is_accepted_and_ignored(run, cli):
    Path("both.toml").write_text("seed = 1\nseeds = [2]")
    assert "two environments" in cli.error("train Pendulum-v1 --env CartPole-v1")
    assert "both seed and seeds" in cli.error("train Pendulum-v1 --config both.toml")
    assert "--online is for a run from a log" in cli.error("resume run --online --steps 500")
    twice = "--env-kwargs max_episode_steps=3 --env-kwargs g=1"
    assert json.loads(cli(f"evaluate run {twice} --episodes 1 --json"))["lengths"] == [3]


def test_a_failed_seed_is_named(cli, monkeypatch):
    monkeypatch.setattr("dropac.executors.ProcessExecutor.run", lambda *_: [{}, ValueError("motor fault")])
    said = cli.error(f"train probes:aiming --seeds 0 1 --out run {TINY_FLAGS}")
    assert "1 of 2 runs failed: run/seed-1" in said and "motor fault" in said
