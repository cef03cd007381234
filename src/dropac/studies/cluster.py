"""Reaching a Ray cluster, or starting one that only this machine can reach."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dropac.errors import InputError, import_extra
from dropac.executors.processes import usable_cores
from dropac.executors.ray import GPU_SHARE, finish_on_ray
from dropac.studies.estimate import seconds_on_cpu
from dropac.studies.execute import Place
from dropac.studies.plan import Run

_CONNECT_SECONDS = 5
_REMEDY = "Give the address that `ray start --head` printed, as HOST:PORT; or leave out --ray to run on this machine."


@contextmanager
def ray_cluster(address: str, runs: Sequence[Run]) -> Iterator[Place]:
    with connected(address) as ray:
        resources = ray.cluster_resources()
        slots = int(resources.get("CPU", 0))
        if any(run.manifest.config.device == "cuda" for run in runs):
            if not resources.get("GPU"):
                raise InputError("This Ray cluster has no GPU. Add a node with one, or use --device cpu.")
            slots = min(slots, int(resources["GPU"] / GPU_SHARE))
        words = f"on Ray, {min(slots, len(runs))} at a time" if slots else "on Ray, once a node with cores joins"
        yield Place(words, seconds_on_cpu(runs, max(slots, 1)), partial(finish_on_ray, ray))


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module."""
    with ExitStack() as stack:
        options = _kept_local(stack) if address == "local" else {}
        ray = import_extra("ray", "ray", "--ray")
        if address not in ("local", "auto"):
            _require_listening(address)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = str(error).partition(" Please ")[0].rstrip(".")
            raise InputError(f"Cannot use Ray at {address}: {cause}. {_REMEDY}") from error
        yield ray


def _require_listening(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it needs a host and a port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address!r}: {error}. {_REMEDY}") from error


def _kept_local(stack: ExitStack) -> dict[str, Any]:
    """Left alone, Ray listens on the LAN, and asks cloud metadata addresses unless HOME describes a cluster."""
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="dropac-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # Workers must still find the user's own packages and compiled programs.
    kept = {"PYTHONUSERBASE": str(Path.home() / ".local"), "XDG_CACHE_HOME": str(Path.home() / ".cache")}
    changed = {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = dict(os.environ)
    stack.callback(os.environ.update, before)
    stack.callback(os.environ.clear)
    os.environ.update(kept | before | changed)
    return {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": len(usable_cores())}
