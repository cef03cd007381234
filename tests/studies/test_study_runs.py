import json
import signal
import time
from pathlib import Path

import pytest
from probes import TINY, TINY_FLAGS, same_weights

import dropac
from dropac.cli.main import main

SETTINGS = "".join(f"{name} = {json.dumps(value)}\n" for name, value in TINY.items()) + "eval_every = 0\n"
PENDULUM = f'env = "Pendulum-v1"\nfinal_episodes = 2\n{SETTINGS}'


def runs_of(output):
    return json.loads(output)["studies"][0]["runs"]


def test_a_failed_run_is_reported_and_the_rest_get_their_report(cli, capsys):
    grid = '[grid]\nenv = ["probes:Breaking-v0", "probes:Aiming-v0"]\n'
    Path("s.toml").write_text(f'title = "Two probes"\nsteps = 200\n{SETTINGS}{grid}')
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        main(["study", "s.toml", "--json"])
    output, errors = capsys.readouterr()
    broken, whole = runs_of(output)
    assert (broken["state"], whole["state"], whole["steps"]) == ("failed", "finished", 200)
    assert "Failed: runs/s/probes-Breaking-v0/seed-0: At training step 137" in errors and "rough" in errors
    assert "Two probes" in Path(json.loads(output)["studies"][0]["report"]).read_text()
    assert [run["state"] for run in runs_of(cli("study s.toml --plan --json"))] == ["started", "finished"]


def test_shards_skipping_extending_and_refusing(cli):
    Path("s.toml").write_text(f"steps = 150\nseeds = [0, 1]\n{PENDULUM}")
    first, second = (Path(f"out/Pendulum-v1/seed-{seed}") for seed in (0, 1))
    assert "without --shard" in cli("study s.toml --out out --shard 1/2")
    assert not second.exists() and not Path("out/report").exists()
    assert len(json.loads((first / "summary.json").read_text())["returns"]) == 2

    before = {file: file.stat().st_mtime_ns for file in first.iterdir()}
    second.mkdir()  # As a process leaves it that is killed before it writes the manifest.
    assert "2 of 2 runs are finished" in cli("study s.toml --out out --device cpu --shard 1/1")
    assert "Nothing is left" in cli("study s.toml --out out --plan")
    assert "gone past 100 steps" in cli("study s.toml --out out --steps 100 --plan")
    for seeds in ("2 0", "2"):
        assert "its gamma is 0.99, not 0.9." in cli.error(f"study s.toml --out out --set gamma=0.9 --seeds {seeds}")
    assert before == {file: file.stat().st_mtime_ns for file in first.iterdir()}
    assert not Path("out/Pendulum-v1/seed-2").exists()

    assert "2 to resume" in cli("study s.toml --out out --steps 260 --plan")
    assert runs_of(cli("study s.toml --out out --steps 260 --shard 0/2 --json"))[0]["steps"] == 260
    cli(f"train Pendulum-v1 --seeds 1 --steps 260 --eval-every 0 --out alone {TINY_FLAGS}")
    assert same_weights(dropac.load(second), dropac.load("alone"))

    cli("study s.toml --out out --shard 0/2 --set final_episodes=3")
    summary = json.loads((second / "summary.json").read_text())
    assert (summary["steps"], len(summary["returns"])) == (260, 3)


def test_a_stopped_study_goes_on_with_the_same_command(cli):
    Path("s.toml").write_text(f"log_every = 100\n{PENDULUM}")
    run = Path("runs/s/Pendulum-v1/seed-0")
    process = cli.start("study s.toml --steps 10000000")
    while process.poll() is None and not ((run / "timing.jsonl").exists() and (run / "timing.jsonl").stat().st_size):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    errors = process.communicate()[1]
    assert process.returncode == 143 and "The same command goes on" in errors and "Traceback" not in errors

    (stopped,) = runs_of(cli("study s.toml --steps 10000000 --plan --json"))
    assert stopped["state"] == "started" and stopped["steps"] >= 100
    timing, goal = (run / "timing.jsonl").read_text(), stopped["steps"] + 300
    assert runs_of(cli(f"study s.toml --steps {goal} --shard 1/1 --json"))[0]["steps"] == goal
    assert (run / "timing.jsonl").read_text().startswith(timing)
