import json
import re
from pathlib import Path
from typing import get_args

import pytest
from probes import TINY, TINY_FLAGS

import dropac
from dropac.cli.main import Command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WORKED = ROOT / "docs/table-to-decision.md"


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def readers_own(tmp_path, monkeypatch):
    """The files and names that some pages take the reader to have."""
    monkeypatch.chdir(tmp_path)
    agent = dropac.SAC("Pendulum-v1", out="runs/mine", **TINY).learn(200)
    log = dropac.collect("runs/mine", "Pendulum-v1", episodes=10)
    dropac.write_log(log, "episodes.csv")
    Path("clicks.csv").write_text("user_age,item,click\n" + "".join(f"{20 + n},{n % 3},{n % 2}\n" for n in range(30)))
    return {"dropac": dropac, "agent": agent, "log": log}


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page) and page != WORKED], ids=lambda x: x.name)
def test_examples_run(page, readers_own):
    for example in examples_in(page):
        exec(example, readers_own)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_commands_of_getting_started_run_when_shortened(cli):
    shortened = {"train": f"--steps 100 {TINY_FLAGS}", "collect": "--episodes 20", "ope": "--updates 50"}
    lines = re.findall(r"^dropac (.*)", (ROOT / "docs/getting-started.md").read_text(), re.MULTILINE)
    shown = [cli(f"{line} {(shortened | {'study': '--plan'}).get(line.split()[0], '')}") for line in lines]
    assert len(shown) == 6 and all(shown)


def test_the_worked_example_gives_what_its_page_says(cli):
    prepare, act = examples_in(WORKED)
    exec(prepare, names := {})
    lines = re.findall(r"^dropac (.*)", WORKED.read_text().replace("\\\n", ""), re.MULTILINE)
    rule, _, learned, explained = (json.loads(cli(f"{line} --json")) for line in lines)
    exec(act, names)
    policy = learned["policies"][0]
    assert (rule["verdict"], policy["verdict"], policy["episodes"]) == ("cannot tell", "better", 1410)
    assert all(f"{each['value']:.2f} sales" in WORKED.read_text() for each in (rule, policy))
    assert learned["comparisons"][0]["verdict"] == "cannot tell" and Path("decision.html").exists()
    assert explained["actions"]["opt-out"] == 1 and set(names["table"].next_offer) == {"opt-out"}


def test_the_reference_names_every_command_and_public_name():
    names = [f"dropac {command.__name__.lower()} " for command in get_args(Command)]
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in [*names, *(f"`dropac.{name}`" for name in dir(dropac))] if name not in text] == []
