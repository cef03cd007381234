import io
import json
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import TINY, Probe
from safetensors import safe_open
from safetensors.numpy import save_file

import dropac

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
LEAVES = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 9, shape, dtype), SHAPES, st.sampled_from(["f4", "f8", "i8"])),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), st.integers(-2, 2)),
    st.just(spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]])),
    st.just(spaces.MultiBinary(3)),
)
OBSERVATIONS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)
ACTIONS = st.one_of(
    st.builds(
        lambda shape, low, width, dtype: spaces.Box(low, low + width, shape, dtype),
        SHAPES,
        st.integers(-300, 300),
        st.integers(0, 50),
        st.sampled_from(["f2", "f4", "f8", "i4"]),
    ),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-2, 2)),
)


def run_onnx(policy, path, batch):
    session = onnxruntime.InferenceSession(dropac.export_onnx(policy, path))
    inputs = {}
    for part in policy.spaces.observations.parts:
        values = batch
        for key in part.path:
            values = values[key]
        inputs[part.name] = np.asarray(values, np.int64 if part.ranges else np.float32)
    return session.run(["action"], inputs)[0]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(OBSERVATIONS, ACTIONS, st.integers(1, 4))
def test_any_spaces_survive_saving_and_export(observations, actions, size):
    policy = dropac.EnergyAC(Probe(observation_space=observations, action_space=actions), **TINY).policy
    policy.actor[-1].weight[:] = np.random.default_rng(0).normal(0, 3, policy.actor[-1].weight.shape)
    batched = batch_space(observations, size)
    batched.seed(0)
    batch = batched.sample()
    with tempfile.TemporaryDirectory() as folder:
        loaded = dropac.load(policy.save(Path(folder, "policy")))
        exported = run_onnx(loaded, Path(folder, "policy.onnx"), batch)
    together, _ = loaded.predict(batch)
    np.testing.assert_allclose(exported, together, rtol=2e-3, atol=1e-3)
    assert exported.dtype == together.dtype and exported.shape == together.shape
    for one, action, features in zip(
        iterate(batched, batch), together, loaded.encoder.one_hot(loaded.spaces.observations.encode(batch)), strict=True
    ):
        assert np.array_equal(features, np.float32(spaces.flatten(observations, one)))
        assert actions.contains(np.asarray(action)) and actions.contains(np.asarray(policy.predict(one)[0]))
        np.testing.assert_allclose(policy.predict(one)[0], action, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_structured_observations_train_and_export(name, tmp_path):
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(100, 101, (2,))])
    space = spaces.Dict({"pair": pair, "grid": spaces.Box(-1, 1, (2, 2))}, seed=0)
    env = Probe(observe=lambda env: space.sample(), observation_space=space, action_space=spaces.Box(0, 8, (2, 3)))
    agent, batch = getattr(dropac, name)(env, **TINY).learn(200), batch_space(space, 7).sample()
    np.testing.assert_allclose(run_onnx(agent.policy, tmp_path / "p.onnx", batch), agent.predict(batch)[0], atol=1e-4)


def test_predict_needs_numpy_and_safetensors_alone():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxtyping", "optax", "gymnasium", "scipy", "rich", "psutil", "duckdb"]))
import dropac
policy = dropac.load({str(FIXTURE)!r})
print(policy.predict([1, 0, 0.5])[0].shape, policy.predict([[1, 0, 0.5]], deterministic=False)[0].shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1,) (1, 1)\n"


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(4), "shape"),
        (np.zeros((2, 2, 3)), "shape"),
        (np.array([0, np.nan, 0]), r"observation\[1\] is nan"),
        ((np.zeros(3), {}), "that reset returns"),
    ],
)
def test_predict_refuses_a_bad_observation(observation, message):
    with pytest.raises(dropac.DropacError, match=message):
        dropac.load(FIXTURE).predict(observation)


@pytest.mark.parametrize("fixture", sorted(FIXTURE.parent.glob("format-*")), ids=lambda path: path.name)
def test_a_policy_of_each_format_acts_as_it_did(fixture):
    expected, policy = json.loads((fixture / "expected.json").read_text()), dropac.load(fixture)
    actions, _ = policy.predict(expected["observations"])
    assert actions.ravel().tolist() == pytest.approx(np.ravel(expected["actions"]).tolist(), abs=1e-5)
    np.testing.assert_allclose(policy.q_value(expected["observations"], actions), expected["q"], rtol=1e-4)


class Planted:
    def __reduce__(self):
        return (Path("planted").touch, ())


def test_damaged_and_foreign_files_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = (FIXTURE / "seed-0" / "policy.safetensors").read_bytes()
    flipped = whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:]
    for contents in (b"", whole[: len(whole) // 2], flipped, pickle.dumps(Planted())):
        Path("bad.safetensors").write_bytes(contents)
        with pytest.raises(dropac.DropacError, match="damaged, or is not a dropac policy"):
            dropac.load("bad.safetensors")
    assert not Path("planted").exists()
    with pytest.raises(dropac.DropacError, match="is a dropac checkpoint, not a policy"):
        dropac.load(FIXTURE / "seed-0" / "checkpoint.safetensors")


def test_a_file_from_a_newer_release_is_named(tmp_path):
    with safe_open(FIXTURE / "seed-0" / "policy.safetensors", "numpy") as file:
        header = json.loads(file.metadata()["dropac"])
    save_file({}, tmp_path / "new.safetensors", {"dropac": json.dumps(header | {"format_version": 99})})
    with pytest.raises(dropac.DropacError, match=r"newer release.*version 99.*Upgrade"):
        dropac.load(tmp_path / "new.safetensors")


def test_a_loaded_policy_samples_afresh_unless_it_is_seeded():
    def sample(**options):
        return dropac.load(FIXTURE, **options).predict([1, 0, 0.5], deterministic=False)[0].item()

    assert sample() != sample()
    assert sample(seed=3) == sample(seed=3) != sample(seed=4)


def test_a_folder_copied_on_macos_still_holds_one_policy(tmp_path):
    dropac.load(FIXTURE).save(tmp_path / "best")
    (tmp_path / "._best.safetensors").write_bytes(b"attributes")
    assert dropac.load(tmp_path).steps == dropac.load(FIXTURE).steps


def test_a_stable_baselines_model_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", "")
    with pytest.raises(dropac.DropacError, match=r"is a Stable-Baselines3 model.*warmup_policy"):
        dropac.load(tmp_path / "model")


@pytest.mark.parametrize(("path", "message"), [(".", "is a folder"), (io.BytesIO(), "by its path")])
def test_saving_needs_a_files_name(path, message):
    with pytest.raises(dropac.DropacError, match=message):
        dropac.load(FIXTURE).save(path)
