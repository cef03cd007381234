import itertools
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from report_runs import read_table, results_of, write_monitor, write_run

from dropac.errors import InputError
from dropac.studies.report import replace_report, sections, write_report
from dropac.studies.report.figures import Palette
from dropac.studies.report.sections import Picture, all_sections
from dropac.studies.report.statistics import ranked


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def figures(monkeypatch):
    """Gives the figures of the runs under a path, by name, without the cost of rendering them."""
    monkeypatch.setattr(sections, "rendered", lambda figure: figure)

    def draw(path):
        parts = [part for section in all_sections(results_of(path)) for part in section.parts]
        return {part.name: part.image for part in parts if isinstance(part, Picture)}

    return draw


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_first_figures_are_algorithms_by_tasks_for_each_rising_noise(tmp_path, figures):
    grid = itertools.product(["gaussian:10", None, "gaussian:3"], ["A-v0", "B-v0"], ["td3", "sac"], ["dr", "td"])
    for at, (noise, env, algo, target) in enumerate(grid):
        write_run(tmp_path / str(at), noise=noise, env=env, algo=algo, target=target, score=at + 1.0)
    drawn = figures(tmp_path)
    assert list(drawn)[:4] == ["steps-no-noise", "steps-gaussian-3", "steps-gaussian-10", "noise-gaussian"]
    first = drawn["steps-no-noise"]
    assert [axes.get_title() for axes in first.axes] == ["SAC on A-v0", "SAC on B-v0", "TD3 on A-v0", "TD3 on B-v0"]
    assert legend(first) == ["td", "dr"]
    assert [line.get_ydata()[-1] for line in first.axes[0].lines] == [12, 11]
    assert list(drawn["noise-gaussian"].axes[0].lines[0].get_ydata()) == [12, 20, 4]


def test_a_large_grid_shows_its_baseline_and_its_best(tmp_path, figures):
    for at in range(1, 31):
        write_run(tmp_path / str(at), n_envs=at, score=float(at))
    drawn = figures(tmp_path)
    assert legend(drawn["steps-no-noise"]) == ["dr, n_envs=1", *(f"dr, n_envs={at}" for at in range(24, 31)), "22 more"]
    labels = [label.get_text() for label in drawn["iqm"].axes[0].get_yticklabels()]
    assert labels == ["SAC dr, n_envs=1", *(f"SAC dr, n_envs={at}" for at in range(12, 31))]


def test_a_variant_has_one_colour_in_every_algorithm(tmp_path):
    for algo, target in itertools.product(["sac", "td3"], ["td", "dr"]):
        write_run(tmp_path / algo / target, algo=algo, target=target)
    groups = results_of(tmp_path).groups
    palette = Palette([group.method for group in groups], ranked(groups))
    first, second, third, fourth = (palette(group.method) for group in groups)
    assert first == third != second == fourth


def test_the_command_writes_a_page_that_needs_nothing_else(cli):
    for seed in range(3):
        write_run(cli.folder / "runs" / "dr", seed, score=10.0 + seed)
        write_run(cli.folder / "runs" / "td", seed, score=1.0 + seed, target="td", stop=500 if seed == 2 else None)
    result = json.loads(cli("report runs --json"))
    out = cli.folder / "report"
    pictures = itertools.product(["steps-no-noise", "time-no-noise", "iqm", "improvement"], ["png", "pdf", "csv"])
    names = {f"{name}.{suffix}" for name, suffix in pictures} | {"spread.png", "spread.pdf", "report.html"}
    names |= {"scores.csv", "normalisation.csv", "runs.csv", "unscored.csv"}
    assert {cli.folder / file for file in result["files"]} == {out / name for name in names} == set(out.glob("[!.]*"))
    assert (result["runs"], result["score"], result["unscored"][0]["run"]) == (6, "evaluation", "runs/td/seed-2")
    assert (out / "iqm.png").read_bytes()[:4] == b"\x89PNG" and (out / "iqm.pdf").read_bytes()[:4] == b"%PDF"
    rows = [(row["method"], row["seeds"], row["unscored"], row["mean"]) for row in read_table(out / "scores.csv")]
    assert rows == [("SAC td", "2", "1", "1.5"), ("SAC dr", "3", "0", "11.0")]
    page = Page(cli.folder / result["page"])
    assert all(address.startswith(("#", "data:image/png")) for address in page.addresses)
    for words in ("Figure 1. Return against steps", "deterministic evaluation", "runs/td/seed-2", "too good"):
        assert words in page.text


def test_names_stay_text(tmp_path):
    env, title = "=1+1<script>$\\nonsense{$", "</title><script>alert(1)</script> 実験"
    write_run(tmp_path / "runs", env=env, env_kwargs={"<i>": "\r\n$^$"})
    write_monitor(tmp_path / "runs" / "<u>$_$ 実験" / "monitor.csv", range(10), env=env)
    page = Page(write_report([tmp_path / "runs"], tmp_path / "out", title))
    assert not page.tags & {"script", "i", "u"}
    assert title in page.text and env in page.text and "SB3 <u>$_$ 実験" in page.text
    assert read_table(tmp_path / "out" / "steps-no-noise.csv")[0]["task"] == f"'{env}"


def test_runs_that_all_failed_give_a_list_and_need_no_jax(tmp_path):
    write_run(tmp_path / "runs", stop=0)
    (tmp_path / "runs" / "monitor.csv").write_text("broken")
    script = "import sys; from dropac.studies.report import write_report as w; w(['runs'], 'out', 'Title')"
    command = [sys.executable, "-c", f"{script}; assert 'jax' not in sys.modules"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Cannot read the monitor file" in done.stderr
    assert "It recorded no step of 1,000" in Page(tmp_path / "out" / "report.html").text


def test_mistakes_name_their_cause(cli):
    (cli.folder / "empty").mkdir()
    write_run(cli.folder / "runs")
    assert "no folder missing" in cli.error("report missing")
    assert "no run in empty" in cli.error("report runs empty")
    assert "at least one" in cli.error("report")
    assert "probes.py is a file" in cli.error("report runs --out probes.py/report")
    assert not (cli.folder / "report").exists()


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_a_second_report_removes_the_first_and_nothing_else(tmp_path):
    (tmp_path / "notes.png").write_bytes(b"mine")
    replace_report(tmp_path, {"report.html": b"1", "stale.png": b"1", "edited.csv": b"1"})
    (tmp_path / "edited.csv").write_bytes(b"mine")
    replace_report(tmp_path, {"report.html": b"2"})
    assert visible(tmp_path) == {"notes.png": b"mine", "edited.csv": b"mine", "report.html": b"2"}


@pytest.mark.parametrize("name", ["scores.csv", "runs.csv"], ids=["edited", "foreign"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    replace_report(tmp_path, {"report.html": b"1", "scores.csv": b"1"})
    (tmp_path / name).write_bytes(b"mine")
    before = visible(tmp_path)
    with pytest.raises(InputError, match=f"{name} was not written by a report"):
        replace_report(tmp_path, {"report.html": b"2", "scores.csv": b"2", "runs.csv": b"2"})
    assert visible(tmp_path) == before


def test_a_report_that_was_cut_off_is_cleared_by_the_next(tmp_path, monkeypatch):
    def cut_off(path, write):
        if path.name == "b.png":
            raise KeyboardInterrupt
        write(path)

    replace_report(tmp_path, {"a.png": b"1", "b.png": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dropac.studies.report.write_atomically", cut_off)
        replace_report(tmp_path, {"a.png": b"2", "b.png": b"2"})
    replace_report(tmp_path, {"c.png": b"3"})
    assert visible(tmp_path) == {"c.png": b"3"}
