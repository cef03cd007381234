"""Trains jobs on a Ray cluster, and copies each checkpoint back to the job's folder on this machine."""

import logging
import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import dropac
from dropac.errors import DropacError, InputError, TrainingError, import_extra
from dropac.executors.executor import Died, Ended, Executor, Message
from dropac.executors.ray_worker import ChangeTracker, RayWorker, Status, user_modules, write_run_files
from dropac.resources import core_count
from dropac.runs.jobs import Job

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_GPU_SHARE = 0.25
_MAX_PENDING = 16
"""Workers that are requested but have not started. This demand is what makes an autoscaling cluster grow."""
_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 5
_SAME_VERSIONS = f"Every node needs dropac {dropac.__version__}, with the same Python and Ray as here."
_GIVE_ADDRESS = "Give the address that `ray start --head` printed, as HOST:PORT, or leave out --ray to run here."


@dataclass
class _Attempt:
    """One worker's try at one job."""

    job: int
    actor: "ActorHandle"
    started: bool = False
    folder_lock: ExitStack = field(default_factory=ExitStack)


class RayExecutor(Executor):
    """Gives each job an actor of its own.

    Args:
        jobs: The runs to finish.
        devices: The `device` setting of each job. Only "cuda" takes a share of a GPU.
        ray: The module, as `connect` yields it.
    """

    def __init__(self, jobs: Sequence[Job], devices: Sequence[str], ray: ModuleType) -> None:
        slots = min(len(jobs), _cluster_slots(ray.cluster_resources(), "cuda" in devices))
        description = f"on Ray, {slots} at a time" if slots else "on Ray, once a node with cores joins"
        super().__init__(jobs, max(slots, 1), description)
        self._ray = ray
        self._devices = devices
        self._actor_class = ray.remote(RayWorker)
        self._modules = user_modules()
        self._attempts: dict[ObjectRef, _Attempt] = {}
        """Each attempt, by the reply that is awaited from its worker."""

    def close(self) -> None:
        while self._attempts:
            self._end(self._attempts.popitem()[1])

    def _start_waiting_jobs(self) -> None:
        pending = sum(not attempt.started for attempt in self._attempts.values())
        for _ in range(min(len(self._waiting), _MAX_PENDING - pending)):
            index = self._waiting.popleft()
            on_gpu = self._devices[index] == "cuda"
            actor = self._actor_class.options(num_cpus=1, num_gpus=_GPU_SHARE if on_gpu else 0).remote(on_gpu)
            self._attempts[actor.version.remote()] = _Attempt(index, actor)

    def _receive(self, stop: bool) -> list[Message]:
        if stop:
            for reply in [reply for reply, attempt in self._attempts.items() if not attempt.started]:
                self._end(self._attempts.pop(reply))
        if not self._attempts:
            return []
        # Ray returns the reply that has been awaited longest, so every worker gets its turn.
        ready, _ = self._ray.wait(list(self._attempts), timeout=_POLL_SECONDS)
        return [message for reply in ready for message in self._answer(reply, stop)]

    def _is_busy(self) -> bool:
        return bool(self._attempts)

    def _answer(self, reply: "ObjectRef", stop: bool) -> list[Message]:
        """Returns the messages in a worker's reply. Asks the worker again, unless its attempt is over."""
        attempt = self._attempts.pop(reply)
        try:
            if not attempt.started:
                self._start(attempt, version=self._ray.get(reply))
                return []
            messages = self._take_status(attempt.job, self._ray.get(reply))
        except self._ray.exceptions.RayError as error:
            messages = [self._failure(attempt.job, error)]
        except (DropacError, OSError) as error:
            messages = [Ended(attempt.job, error)]
        if any(isinstance(message, Ended | Died) for message in messages):
            self._end(attempt)
        else:
            self._attempts[attempt.actor.status.remote(stop)] = attempt
        return messages

    def _start(self, attempt: _Attempt, version: str) -> None:
        if version != dropac.__version__:
            raise TrainingError(f"A worker has dropac {version}. {_SAME_VERSIONS}")
        job = self.jobs[attempt.job]
        attempt.started = True
        attempt.folder_lock.enter_context(job.folder.locked())
        run_files = ChangeTracker(job.folder.path).changed_files()
        self._attempts[attempt.actor.start.remote(attempt.job, job, run_files, self._modules)] = attempt

    def _take_status(self, index: int, status: Status) -> list[Message]:
        folder = self.jobs[index].folder
        write_run_files(status.files, folder.path)
        for message in status.messages:
            if isinstance(message, Ended) and isinstance(message.outcome, dict):
                # The worker's summary names its scratch folder.
                message.outcome["policy"] = str(folder.policy)
        return status.messages

    def _failure(self, index: int, error: Exception) -> Message:
        """A worker that cannot even start a job would fail again, so that does not count as a death."""
        if isinstance(error, self._ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
            cause = str(error).strip().splitlines()[-1]
            return Ended(index, TrainingError(f"A worker could not start the run ({cause}). {_SAME_VERSIONS}"))
        return Died(index, type(error).__name__)

    def _end(self, attempt: _Attempt) -> None:
        attempt.folder_lock.close()
        self._ray.kill(attempt.actor)


def _cluster_slots(resources: dict[str, float], on_gpu: bool) -> int:
    """Returns how many jobs the cluster can run at a time."""
    cores = int(resources.get("CPU", 0))
    if not on_gpu:
        return cores
    if not resources.get("GPU"):
        raise InputError("This Ray cluster has no GPU. Add a node with one, or use --device cpu.")
    return min(cores, int(resources["GPU"] / _GPU_SHARE))


@contextmanager
def connect(address: str) -> Iterator[ModuleType]:
    """Yields the `ray` module, connected to a cluster.

    Args:
        address: HOST:PORT, "auto" for this machine's cluster, or "local" to start one that only this machine can reach.
    """
    with ExitStack() as stack:
        options = stack.enter_context(_loopback_only()) if address == "local" else {}
        ray = import_extra("ray", "ray", "--ray")
        if address not in ("local", "auto"):
            _require_listening(address)
        stack.callback(ray.shutdown)
        try:
            with _hangup_ignored():
                ray.init(address, logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = str(error).partition(" Please ")[0].rstrip(".")
            raise InputError(f"Cannot use Ray at {address}: {cause}. {_GIVE_ADDRESS}") from error
        yield ray


def _require_listening(address: str) -> None:
    """Fails within seconds, where Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it needs a host and a port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address!r}: {error}. {_GIVE_ADDRESS}") from error


@contextmanager
def _loopback_only() -> Iterator[dict[str, Any]]:
    """Sets the environment variables, and yields the options, that keep a new Ray off the network.

    By default Ray listens on the LAN, and it asks cloud metadata addresses unless HOME describes a cluster.
    """
    before = dict(os.environ)
    # Workers must still find the user's own packages and compiled programs.
    user_folders = {"PYTHONUSERBASE": str(Path.home() / ".local"), "XDG_CACHE_HOME": str(Path.home() / ".cache")}
    with tempfile.TemporaryDirectory(prefix="dropac-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        offline = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ.update(user_folders | before | offline)
        try:
            yield {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": core_count()}
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def _hangup_ignored() -> Iterator[None]:
    """Processes started here inherit this. A closed terminal would otherwise end a local Ray before its runs save."""
    with ExitStack() as undo:
        if hasattr(signal, "SIGHUP"):
            undo.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN))
        yield
