import json
import os
import re
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import onnxruntime
import pytest
from probes import TINY_FLAGS

import dropac
from dropac.cli.output import print_result, table


def test_train_evaluate_extend_and_export(cli):
    line = f"train Pendulum-v1 --noise gaussian:3 --steps 1000 --eval-every 500 --tensorboard {TINY_FLAGS}"
    words = cli(line)
    assert all(text in words for text in ("Final score", "could not explain", "clean", "observed"))
    run = Path("runs/Pendulum-v1-sac-dr/seed-0")
    assert imageio.imread(run / "curve.png").std() > 0 and list(run.glob("tensorboard/events*"))
    config = json.loads((run / "config.json").read_text())
    assert (config["format_version"], config["noise"], "jax" in config["versions"]) == (4, "gaussian:3", True)
    records = [json.loads(text) for text in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if record["kind"] == "eval"] == [500, 1000]

    policy = (run / "policy.safetensors").read_bytes()
    assert "never overwritten" in cli.error(f"{line} --seeds 1 0 --out {run.parent}")
    assert json.loads(cli(f"{line} --json"))["out"] == f"{run.parent}-2"
    assert (run / "policy.safetensors").read_bytes() == policy and not (run.parent / "seed-1").exists()

    first, again, sampled = (
        json.loads(cli(f"evaluate {run.parent} --episodes 3 --json {flag}")) for flag in ("", "", "--stochastic")
    )
    assert first == again != sampled
    assert first["interval"][0] < first["mean"] == pytest.approx(np.mean(first["returns"]))
    for video in ("walk.mp4", "walk.gif"):
        cli(f"evaluate {run} --episodes 2 --eval-time-limit 6 --video {video}")
        assert len(imageio.imread(video)) == 6

    assert "new total" in cli.error(f"resume {run} --steps 500")
    assert json.loads(cli(f"resume {run} --steps 1100 --json"))["runs"][0]["steps"] == 1100
    cli(f"export {run} policy.onnx")
    observations = np.float32([[1, 0, 2], [0, 1, -3]])
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})
    np.testing.assert_allclose(exported, dropac.load(run).predict(observations)[0], atol=1e-5)


def test_your_own_environment_from_any_folder_is_never_imported_by_a_file(cli):
    Path("mine.py").write_text("from probes import aiming as Mine\nopen('imported', 'w').close()\n")
    script = str(Path(sys.executable).with_name("dropac"))
    line = f"train mine:Mine --env-kwargs scale=0 --steps 60 --out run {TINY_FLAGS}"
    subprocess.run([script, *line.split()], check=True, capture_output=True)
    Path("imported").unlink()
    assert "--env" in cli.error("evaluate run") and "--env" in cli.error("resume run")
    assert not Path("imported").exists()
    assert json.loads(cli("evaluate run --env mine:Mine --json"))["mean"] == 0
    assert "The policy is for" in cli.error("evaluate run --env Pendulum-v1")


def test_flags_lie_on_top_of_a_file_on_top_of_the_preset(cli):
    Path("run.toml").write_text(
        'env = "Pendulum-v1"\nsteps = 5\npreset = "textbook"\nGamma = 0.5\nhidden = [8]\nbatch-size = 4\nseed = 7\n'
        "eval_episodes = 0\n[env_kwargs]\ng = 3.0\nmax_episode_steps = 2\n",
        "utf-8-sig",
        newline="\r\n",
    )
    cli("train --config run.toml --out run --gamma 0.99 --learning-rate=1e-3 --scale-rewards --env-kwargs g=4")
    config = json.loads(Path("run/seed-7/config.json").read_text())
    expected = {"steps": 5, "target": "td", "hidden": [8], "gamma": 0.99, "learning_rate": 1e-3, "batch_size": 4}
    expected |= {"scale_rewards": True, "normalise_critic": False, "env_kwargs": {"g": 4, "max_episode_steps": 2}}
    assert {name: config[name] for name in expected} == expected


def test_discrete_actions_choose_the_energy_policy(cli):
    cli(f"train CartPole-v1 --steps 100 --out run {TINY_FLAGS}")
    assert dropac.load("run").config.algo == "energy"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name an environment"),
        ("train Pendulm-v1", "Did you mean"),
        ("train nowhere:Thing-v0", "Cannot import 'nowhere'"),
        ("train Pendulum-v1 --env-kwargs h=1", "unexpected keyword"),
        ("train Pendulum-v1 --stepz 5", "--stepz"),
        ("train Pendulum-v1 --steps -5", "steps must be 1 or more"),
        ("train Pendulum-v1 --gamma 1.5", "gamma must be between 0 and 1"),
        ("train Pendulum-v1 --gamma nan", "gamma must be between 0 and 1"),
        ("train Pendulum-v1 --noise loud", "Unknown noise"),
        ("train Pendulum-v1 --exploration-noise 0.9", "exploration_noise has no effect"),
        ("train Pendulum-v1 --hidden 100000 100000", "would not fit"),
        ("train Pendulum-v1 --seeds 1 1", "once only"),
        ("train Pendulum-v1 --window 3 --batch-size 128", "multiple of window"),
        ("train Pendulum-v1 --schedule steps", "linear:UPDATES"),
        ("train Pendulum-v1 --device cuda", "no cuda device"),
        ("train Pendulum-v1 --config missing.toml", "missing.toml"),
        ("train Pendulum-v1 --config probes.py", "not TOML"),
        ("train CartPole-v1 --algo sac", "--algo energy"),
        ("train CartPole-v1 --target eq3.1", "Choose another target"),
        ("evaluate nothing", "no policy at nothing"),
        ("resume nothing", "no run in nothing"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, line, message):
    assert message in cli.error(line)
    assert not Path("runs").exists()


def test_a_nan_from_the_environment_gets_one_message(cli):
    process = cli.start(f"train probes:Breaking-v0 --steps 2000 {TINY_FLAGS}")
    output, errors = process.communicate()
    assert (process.returncode, output) == (1, "")
    device, message = errors.splitlines()
    assert device == "Training on the CPU." and message.startswith(
        "error: At training step 137, observation[2] is nan."
    )


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("mujoco", "train Hopper-v5", "mujoco"),
        ("tensorboardX", "train Pendulum-v1 --tensorboard", "tensorboard"),
        ("onnx", "export {} p.onnx", "onnx"),
        ("imageio_ffmpeg", "evaluate {} --video v.mp4", "video"),
    ],
)
def test_a_missing_extra_gives_its_command(cli, monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli.error(line.format(Path(__file__).parents[1] / "fixtures" / "format-1"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dropac", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout and "tyro" in imported and not imported & {"jax", "numpy", "gymnasium"}


def test_json_stays_alone_when_an_environment_prints(cli):
    Path("loud.py").write_text("from probes import Probe\ndef Loud():\n    print('connected')\n    return Probe()\n")
    assert json.loads(cli(f"train loud:Loud --steps 10 --out run --json {TINY_FLAGS}"))["mean"] == 5
    assert json.loads(cli("evaluate run --env loud:Loud --json"))["mean"] == 5
    Path("native.py").write_text(
        "import ctypes, os\nfrom probes import Probe\ndef Loud():\n"
        "    os.write(1, b'unbuffered')\n    ctypes.CDLL(None).puts(b'buffered until exit')\n    return Probe()\n"
    )
    output, errors = cli.start("evaluate run --env native:Loud --json").communicate()
    assert json.loads(output)["mean"] == 5 and "unbuffered" in errors and "until exit" in errors


def test_json_is_strict(capsys):
    print_result({"interval": [float("nan"), float("inf")], "name": "NaN"}, [], as_json=True)
    assert capsys.readouterr().out == '{"interval": [null, null], "name": "NaN"}\n'


def test_a_table_keeps_its_text_and_aligns_numbers():
    assert table([("[red]a :cat:", "1"), ("b", "22.5")], ("name", "n")).splitlines() == [
        "name             n",
        "[red]a :cat:     1",
        "b             22.5",
    ]


@pytest.mark.parametrize("line", ["train --help", "--version"])
def test_a_closed_pipe_is_silent(cli, line):
    process = cli.start(line)
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141


def test_train_help_opens_with_the_ten_everyday_options(cli):
    first_section = cli.start("train --help").communicate()[0].split("setup options")[0]
    flags = "--help --data --steps --seed --out --json --algo --target --preset --noise --gamma"
    assert re.findall(r"^\W+(?:-h, )?(--[a-z-]+)", first_section, re.MULTILINE) == flags.split()


def test_help_suits_any_encoding(cli):
    process = cli.start("train --help", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252")
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "") and "--trace-lambda" in output


def test_a_run_that_fails_at_once_leaves_its_folder_free(cli):
    assert "step 1," in cli.error("train probes:breaking --env-kwargs at=1 --out run")
    cli("train Pendulum --steps 10 --out run")
    assert "Mean return" in cli("evaluate run --episodes 1")


def test_hindsight_and_updates_between_episodes_are_plain_switches(cli):
    cases = {"": (True, False), "--no-hindsight": (False, False), "--hindsight --update-between-episodes": (True, True)}
    for number, (flags, expected) in enumerate(cases.items()):
        cli(f"train rigs:Reach {flags} --steps 85 --eval-episodes 0 --out {number} {TINY_FLAGS}")
        config = dropac.load(str(number)).config
        assert (config.hindsight, config.update_between_episodes) == expected
    assert "with hindsight" in cli.error("diagnose 0")
