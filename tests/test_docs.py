import re
from pathlib import Path
from typing import get_args

import pytest
from probes import TINY_FLAGS

import dropac
from dropac.cli.main import Command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The examples of the other pages need the reader's own files.
RUNNABLE = ["noisy-rewards", "environments", "runs", "deployment", "from-stable-baselines3", "learning-from-logs"]
RUNNABLE += ["getting-started"]


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_commands_of_getting_started_run_when_shortened(cli):
    shortened = {"train": f"--steps 100 {TINY_FLAGS}", "collect": "--episodes 20", "ope": "--updates 50"}
    lines = re.findall(r"^dropac (.*)", (ROOT / "docs/getting-started.md").read_text(), re.MULTILINE)
    shown = [cli(f"{line} {(shortened | {'study': '--plan'}).get(line.split()[0], '')}") for line in lines]
    assert len(shown) == 6 and all(shown)


def test_the_reference_names_every_command_and_public_name():
    names = [f"dropac {command.__name__.lower()} " for command in get_args(Command)]
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in [*names, *(f"`dropac.{name}`" for name in dir(dropac))] if name not in text] == []
