"""`dropac diagnose` on each kind of run, and what it says when it has no simulator."""

import json
import shutil

import gymnasium as gym
import matplotlib.image
import numpy as np
import pytest

import dropac
from dropac.cli.main import main
from dropac.diagnostics import diagnose
from dropac.errors import InputError

SMALL = {"hidden": (16,), "reward_hidden": (16,), "batch_size": 32, "gamma": 0.8}
ONLINE = SMALL | {"learning_starts": 300, "eval_episodes": 0}
QUICK = {"targets": ["td"], "effort": 0.05}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has no models, so all of them must be fitted."""
    out = tmp_path_factory.mktemp("td3") / "run"
    with dropac.TD3("dropac/LinearQuadratic-v0", target="td", noise="gaussian:30", out=out, **ONLINE) as agent:
        agent.learn(1500)
    return out


def files_of(run):
    return {path.name: path.read_bytes() for path in (run / "seed-0").iterdir()}


def test_every_figure_for_every_target_as_json_and_a_picture(run, capsys):
    before = files_of(run)
    main(["diagnose", str(run), "--json", "--effort", "0.2"])
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    targets = found["targets"]
    assert list(targets) == ["td", "reward-model", "dr-raw", "dr", "peng", "dr-separate", "eq3.1", "eq3.2"]
    assert all(value is not None for figures in targets.values() for name, value in figures.items() if name != "eta")
    assert (found["reference"]["kind"], found["missing"]) == ("rollouts", [])
    assert targets["td"]["variance"] == pytest.approx(900, rel=0.2)
    # The noise drowns all else, so the variance that is measured must be the one that the gain predicts.
    for name in ("reward-model", "dr-raw", "dr"):
        assert targets[name]["variance"] == pytest.approx(900 * targets[name]["noise_gain"], rel=0.3, abs=30)
    assert "fitted briefly" in found["notes"][0]
    assert matplotlib.image.imread(found["picture"]).std() > 0.1
    after = files_of(run)
    assert after.pop("diagnosis.png") and after == before


def test_no_picture_replaces_a_file(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    own = copy / "seed-0" / "diagnosis.png"
    own.write_text("the user's")
    with pytest.raises(InputError, match="already exists"):
        diagnose(copy, picture=own, progress=pytest.fail)
    main(["diagnose", str(copy), "--json", "--targets", "td", "--effort", "0.01"])
    assert json.loads(capsys.readouterr().out)["picture"] == str(own.with_name("diagnosis-2.png"))
    assert own.read_text() == "the user's"


def test_a_normaliser_without_its_statistics_is_refused(run):
    with pytest.raises(InputError, match="statistics"):
        diagnose(run, gym.wrappers.NormalizeObservation(gym.make("dropac/LinearQuadratic-v0")), **QUICK)


class Hardware(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("dropac/LinearQuadratic-v0"))
        self.connection = object()

    def reset(self, **_):
        pytest.fail("It was reset.")

    def step(self, action):
        pytest.fail("It was stepped.")


def test_what_cannot_be_restored_is_left_alone(run, tmp_path):
    found = diagnose(run, Hardware(), picture=tmp_path / "picture.png", **QUICK)
    td = found.targets["td"]
    assert (found.reference, td.bias, td.variance, td.gradient_cosine, found.reward_model.q_bound) == (None,) * 5
    assert "checkpoint_state()" in found.missing[0]
    assert td.noise_gain == pytest.approx(1, rel=1e-4) and td.gradient_variance > 0
    assert found.reward_model.noise_std == pytest.approx(30, rel=0.2)
    assert (tmp_path / "picture.png").exists()


def test_a_log_run_in_words_imports_nothing_on_the_files_word(tmp_path, monkeypatch, capsys):
    rng, out = np.random.default_rng(0), tmp_path / "run"
    rows = np.column_stack([rng.normal(size=2000), rng.integers(2, size=2000), rng.normal(0, 2, 2000)])
    lines = (f"{seen},{action:.0f},{action + noise},0.5,1" for seen, action, noise in rows)
    (tmp_path / "log.csv").write_text("\n".join(["obs_0,action,reward,action_prob,terminated", *lines]))
    with dropac.EnergyAC.from_log(dropac.read_log(tmp_path / "log.csv"), out=out, eval_every=0, **SMALL) as agent:
        agent.learn(200)
    manifest = out / "seed-0" / "config.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"env": "own_task:Task-v0"}))
    (tmp_path / "own_task.py").write_text("raise SystemExit('It was imported.')")
    monkeypatch.chdir(tmp_path)
    main(["diagnose", str(out), "--targets", "dr", "--effort", "0.2"])
    words = capsys.readouterr().out
    assert "Not measured: Each target's bias" in words and "name it with --env" in words
    assert float(words.partition("held-out RMS error ")[2].partition(";")[0]) == pytest.approx(2, rel=0.15)
    assert "noise gain" in words and "RMS bias" not in words


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["pengs"]}, "Did you mean 'peng'"),
        ({"effort": 0}, "effort must be above 0"),
        ({"env": "CartPole-v1"}, "Use the environment that it was trained for"),
    ],
)
def test_mistakes_are_named(run, options, message):
    with pytest.raises(InputError, match=message):
        diagnose(run, **QUICK | options)


def test_a_run_still_warming_up_is_refused(tmp_path):
    with dropac.EnergyAC("dropac/Bandit-v0", out=tmp_path / "run", **ONLINE) as agent:
        agent.learn(10)
    with pytest.raises(InputError, match="Train it further"):
        diagnose(tmp_path / "run")
