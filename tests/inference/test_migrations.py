"""Runs of format version 3 that stored one-hot vectors. `expected.json` holds what that version computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dropac

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["format-3-text-log", "format-3-categories"])
def test_a_run_with_one_hot_rows_goes_on_as_it_would_have(name, tmp_path):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    agent = dropac.resume(shutil.copytree(FIXTURES / name, tmp_path / "run")).learn(64)
    q = agent.q_value(expected["observations"], expected["actions"])
    assert np.abs(q - expected["q"]).max() > 0.01
    np.testing.assert_allclose(q, expected["q_after_64_more_steps"], atol=1e-4)
