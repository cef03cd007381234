"""Run by test_study_ray.py, as root of a network namespace that has only loopback.

It starts a Ray, and gives the study to a second process whose working folder is a file system that no worker sees.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

from dropac.inference.archive import read_archive

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PATIENCE_SECONDS = 300


def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not be started on a real network"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def start_study(root, address):
    script = (
        'mount -t tmpfs none "$0/private" && cd "$0/private" && cp -r "$0"/given/. . && '
        '"$1" -m dropac study study.toml --ray "$2" --shard 1/1 --out out --json; '
        'code=$?; cp -r out "$0/brought-home"; exit $code'
    )
    command = ["unshare", "-m", "sh", "-c", script, str(root), sys.executable, address]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=(root / "errors").open("w"), text=True)


def wait_for(what, has_come, study):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not has_come():
        assert study.poll() is None and time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.1)


def step_of(checkpoint):
    if not checkpoint.exists():
        return 0
    with read_archive(checkpoint, "checkpoint") as tree:
        return tree["loop"]["policy"]["steps"]


def refusal(address):
    from dropac.errors import InputError
    from dropac.executors.ray import connect

    try:
        with connect(address):
            return ""
    except InputError as error:
        return str(error)


def main(root):
    only_loopback()
    from dropac.executors.ray import connect

    with connect("local") as ray:
        address = ray.get_runtime_context().gcs_address
        # As a closed terminal does. Ray must outlive it, or no run could send its last checkpoint home.
        for process in psutil.Process().children(recursive=True):
            process.send_signal(signal.SIGHUP)
        study = start_study(root, address)
        try:
            waiting = root / "waiting"
            checkpoint = Path(f"/proc/{study.pid}/root{root}/private/out/mine-Mine_waits/seed-0/checkpoint.safetensors")
            wait_for("The worker's id", lambda: waiting.exists() and waiting.read_text(), study)
            # An earlier checkpoint may be home while the last is still on its way.
            wait_for("The last checkpoint", lambda: step_of(checkpoint) == 300, study)
            os.kill(int(waiting.read_text()), signal.SIGKILL)
            output = study.communicate(timeout=PATIENCE_SECONDS)[0]
        finally:
            study.kill()
    result = {"address": address, "code": study.returncode, "output": output, "refusal": refusal("127.0.0.1:1")}
    (root / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
