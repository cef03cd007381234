import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from probes import TINY_FLAGS, same_weights

import dropac
from dropac.errors import TrainingError
from dropac.executors.ray_worker import ChangeTracker, write_run_files

HERE = Path(__file__).parent
NAMESPACE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]

STUDY = """
env = "mine:Mine"
steps = 400
checkpoint_every = 100
final_episodes = 1
eval_every = 0
hidden = [16, 16]
reward_hidden = [8]
batch_size = 16
learning_starts = 50
buffer_size = 2000

[[variant]]
name = "waits"
env_kwargs = {{ signals = "{root}" }}

[[variant]]
name = "breaks"
env_kwargs = {{ breaks = true }}
"""
MINE = """
import os, signal, sys, time
from pathlib import Path
import gymnasium as gym
from helpers.limits import LAST_STEP

class Mine(gym.Wrapper):
    def __init__(self, signals=None, breaks=False):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
        self.signals, self.breaks, self.steps = signals and Path(signals), breaks, 0

    def checkpoint_state(self):
        return {}

    def restore_checkpoint_state(self, state):
        pass

    def step(self, action):
        self.steps += 1
        if self.breaks:
            os.write(1, b"printed from C\\n")
            raise ValueError("the arm fell off")
        if self.signals and "dropac.executors.ray_worker" in sys.modules and "dropac.cli.main" not in sys.modules:
            with (self.signals / f"steps-{os.getpid()}").open("a") as file:
                file.write(".")
            if self.steps == LAST_STEP - 1:
                time.sleep(0.6)  # Progress is reported twice a second, and checkpoints leave with it.
            if self.steps == LAST_STEP and not (self.signals / "waiting").exists():
                (self.signals / "waiting").write_text(str(os.getpid()))
                time.sleep(600)
            if self.steps == 30 and (self.signals / "waiting").exists() and not (self.signals / "terminated").exists():
                (self.signals / "terminated").touch()
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(2)
        return self.env.step(action)
"""


def test_a_killed_worker_is_replaced_and_its_run_comes_home_unchanged(cli, tmp_path):
    try:
        subprocess.run([*NAMESPACE, "mount", "-t", "tmpfs", "none", tmp_path], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray is only ever started in a network namespace, and none can be made here")
    for folder in ("private", "given/helpers", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    Path("given/study.toml").write_text(STUDY.format(root=tmp_path))
    Path("given/mine.py").write_text(MINE)
    Path("given/helpers/limits.py").write_text("LAST_STEP = 350\n")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        command = [*NAMESPACE, sys.executable, HERE / "study_cluster.py", tmp_path]
        done = subprocess.run(command, cwd="elsewhere", env=os.environ | {"TMPDIR": scratch}, capture_output=True)
    errors = Path("errors").read_text() if Path("errors").exists() else ""
    assert done.returncode == 0, done.stderr.decode() + errors
    result = json.loads(Path("result.json").read_text())
    assert result["address"].startswith("127.0.0.1:") and result["code"] == 1, errors
    waits, breaks = json.loads(result["output"])["studies"][0]["runs"]
    assert (waits["state"], waits["steps"], breaks["state"]) == ("finished", 400, "failed"), errors
    assert "ValueError: the arm fell off" in breaks["error"] and "died" in errors and "Traceback" not in errors

    assert "Cannot reach Ray" in result["refusal"]

    first = Path(f"steps-{Path('waiting').read_text()}")
    later = [len(file.read_text()) for file in set(Path().glob("steps-*")) - {first}]
    # SIGKILL costs the steps since the checkpoint at 300, and SIGTERM costs none. The final episode has 20.
    assert len(first.read_text()) == 350 and len(later) == 2 and sum(later) == 100 + 20

    cli(f"train Pendulum-v1 --env-kwargs max_episode_steps=20 --steps 400 --eval-every 0 --out here {TINY_FLAGS}")
    home = Path("brought-home/mine-Mine_waits/seed-0")
    assert same_weights(dropac.load(home), dropac.load("here"))
    assert (home / "metrics.jsonl").read_bytes() == Path("here/seed-0/metrics.jsonl").read_bytes()


@pytest.mark.parametrize(
    "name", ["../x", "/tmp/x", "set-aside/..", "tensorboard/../../x", "tensorboard/events./../../x", "evil.py"]
)
def test_only_a_run_s_own_files_are_taken_from_a_worker(tmp_path, name):
    with pytest.raises(TrainingError, match="not a file of a run"):
        write_run_files({"summary.json": b"{}", name: b""}, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_only_what_changed_travels(tmp_path):
    files = {"metrics.jsonl": b"1", "config.json": b"{}", "tensorboard/events.out.1.host": b"2"}
    files["set-aside/metrics.jsonl.1"] = b"3"
    write_run_files(files, tmp_path)
    (tmp_path / ".lock").touch()
    tracker = ChangeTracker(tmp_path)
    assert tracker.changed_files() == files
    (tmp_path / "metrics.jsonl").write_bytes(b"12")
    assert tracker.changed_files() == {"metrics.jsonl": b"12"} and tracker.changed_files() == {}


def test_without_ray_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "'ray' extra" in cli.error("study quick --ray auto")
    assert not Path("runs").exists()
