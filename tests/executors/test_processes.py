import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from probes import TINY_FLAGS
from workers import job

import dropac
from dropac.errors import TrainingError
from dropac.executors import processes
from dropac.executors.executor import Died, Ended, Executor, Progress
from dropac.executors.processes import ProcessExecutor


class Scripted(Executor):
    """Each attempt at its one job gives the next list of messages."""

    def __init__(self, job, attempts):
        super().__init__([job], 1, "by a script")
        self.attempts = list(attempts)
        self.messages = []

    def close(self):
        pass

    def _start_waiting_jobs(self):
        if self._waiting:
            self._waiting.pop()
            self.messages = self.attempts.pop(0)

    def _receive(self, stop):
        return [self.messages.pop(0)]

    def _is_busy(self):
        return bool(self.messages)


@pytest.mark.parametrize(("steps", "finishes"), [([10, 20, 30, 40], True), ([10, 10, 5], False)])
def test_a_job_is_retried_for_as_long_as_it_gets_further(tmp_path, steps, finishes):
    deaths = [[Progress(0, {"step": step}), Died(0, "exit code -9")] for step in steps]
    executor = Scripted(job(tmp_path / "run"), [*deaths, [Ended(0, {"steps": 50})]])
    with pytest.warns(UserWarning, match="continues from its last checkpoint"):
        (outcome,) = executor.run(lambda index, record: None)
    if finishes:
        assert outcome == {"steps": 50}
    else:
        assert isinstance(outcome, TrainingError) and "died 3 times in a row (exit code -9)" in str(outcome)


def test_a_failure_to_save_after_a_signal_is_told(tmp_path):
    executor = Scripted(job(tmp_path / "run"), [[Progress(0, {"step": 1}), Ended(0, OSError("the disk is full"))]])
    with pytest.warns(UserWarning, match="failed while stopping.*disk is full"), pytest.raises(KeyboardInterrupt):
        executor.run(lambda index, record: signal.raise_signal(signal.SIGINT))


@pytest.mark.parametrize(("cores", "gigabytes", "slots"), [(64, 500, 10), (4, 500, 4), (64, 1.6, 3), (64, 0.1, 1)])
def test_workers_fit_the_cores_and_the_memory(monkeypatch, cores, gigabytes, slots):
    monkeypatch.setattr(processes, "core_count", lambda: cores)
    monkeypatch.setattr(processes, "available_memory", lambda: int(gigabytes * 1e9))
    assert ProcessExecutor([None] * 10).description == f"on the CPU, {slots} at a time"


def test_a_dead_worker_is_replaced_and_the_other_jobs_go_on(tmp_path, capfd):
    options = {"env_kwargs": {"folder": str(tmp_path)}, "checkpoint_every": 20}
    crashing = job(tmp_path / "crashing", "workers:Crashing-v0", 40, **options)
    others = [job(tmp_path / str(seed), "workers:Talkative-v0", 40) for seed in range(2)]
    with pytest.warns(UserWarning) as caught:
        outcomes = ProcessExecutor([crashing, *others]).run(lambda index, record: None)
    assert [outcome["steps"] for outcome in outcomes] == [40, 40, 40]
    said = [str(warning.message) for warning in caught]
    assert sum("crashing died (exit code -9)" in text for text in said) == 1 and "the arm is warm" in said
    assert any("step 21 starts a new episode" in text for text in said)

    output, errors = capfd.readouterr()
    cores = len(os.sched_getaffinity(0))
    assert output == "" and f"on {1 if processes.core_count() == cores <= 3 else cores} cores" in errors


def test_an_error_in_the_parent_lets_the_workers_save_and_starts_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "core_count", lambda: 1)
    first, second = (job(tmp_path / str(seed), steps=1_000_000) for seed in range(2))

    def closed_terminal(index, record):
        raise OSError("Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        ProcessExecutor([first, second]).run(closed_terminal)
    assert 0 < dropac.load(first.folder.path).steps < 1_000_000
    assert not second.folder.checkpoint.exists()


@pytest.mark.parametrize(("number", "training"), [(signal.SIGINT, False), (signal.SIGHUP, True)])
def test_a_signal_to_the_whole_group_stops_quietly(cli, number, training):
    """As Ctrl-C and a closed terminal do, while the workers import JAX or while they train."""
    line = f"train Pendulum-v1 --steps 9000000 --checkpoint-every 8000000 --seeds 0 1 --out many {TINY_FLAGS}"
    process = cli.start(line, start_new_session=True)
    metrics = Path("many/seed-0/metrics.jsonl")

    def ready():
        if training:
            return metrics.exists() and metrics.stat().st_size
        return any("spawn_main" in " ".join(child.cmdline()) for child in psutil.Process(process.pid).children())

    while process.poll() is None and not ready():
        time.sleep(0.1)
    os.killpg(process.pid, number)
    errors = process.communicate()[1]
    assert process.returncode == 128 + number and "dropac resume many" in errors
    assert "Traceback" not in errors and "died" not in errors
    assert not training or dropac.load("many/seed-0").steps > 0
