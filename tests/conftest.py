import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# Tests share compiled programs with one another, and leave the user's own cache alone.
os.environ["XDG_CACHE_HOME"] = str(TESTS.parent / "build" / "test-cache")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"


class Cli:
    """Runs `dropac` in a scratch working folder that holds `probes.py`."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys

    def __call__(self, line):
        """In this process. Gives standard output."""
        from dropac.cli.main import main

        self.capsys.readouterr()
        main(line.split())
        return self.capsys.readouterr().out

    def error(self, line):
        with pytest.raises(SystemExit) as stop:
            self(line)
        assert stop.value.code not in (0, None)
        return f"{stop.value.code}{self.capsys.readouterr().err}"

    def start(self, line, **options):
        command = [sys.executable, "-m", "dropac", *line.split()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "probes.py").write_text((TESTS / "probes.py").read_text())
    monkeypatch.chdir(tmp_path)
    return Cli(tmp_path, capsys)


@pytest.fixture(scope="session", autouse=True)
def real_draw_seed():
    """Gives the seed 0 to every agent that has none, so that all tests repeat. Yields the function that it replaces."""
    from dropac.agents import keywords

    real = keywords.draw_seed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keywords, "draw_seed", lambda: 0)
        yield real
