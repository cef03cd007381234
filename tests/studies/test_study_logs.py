import json
from pathlib import Path

import numpy as np
import pandas as pd
from probes import same_weights
from report_runs import read_table

import dropac

SETTINGS = """
steps = 32
hidden = [8]
reward_hidden = [8]
batch_size = 16
eval_every = 0
column = { action = "torque" }
"""
FLAGS = "--steps 32 --hidden 8 --reward-hidden 8 --batch-size 16 --eval-every 0 --column action=torque"


def write_day(name, day, seed=0):
    cells = np.random.default_rng([day, seed]).uniform(-1, 1, (200, 5))
    frame = pd.DataFrame(cells, columns=["obs_0", "obs_1", "obs_2", "torque", "reward"])
    frame.assign(time=1.7e9 + 60 * (200 * day + np.arange(200)), action_prob=0.5).to_csv(name, index=False)


def runs_of(output):
    return json.loads(output)["studies"][0]["runs"]


def test_logs_as_an_axis_and_as_several_files(cli):
    write_day("a.csv", 0)
    write_day("b.csv", 1)
    Path("s.toml").write_text(f'{SETTINGS}[grid]\ndata = ["a.csv", ["a.csv", "b.csv"]]\n')
    assert [run["path"] for run in runs_of(cli("study s.toml --plan --json"))] == [
        "runs/s/a.csv/seed-0",
        "runs/s/a.csv-b.csv/seed-0",
    ]
    assert len(runs_of(cli("study s.toml --plan --json --set data=a.csv,b.csv"))) == 2
    Path("s.toml").write_text(f'{SETTINGS}data = ["a.csv", "b.csv"]\n')
    assert "a row every 1 min" in cli("study s.toml --plan") and not Path("runs").exists()


def test_a_study_trains_as_train_does_and_notices_a_changed_log(cli):
    write_day("a.csv", 0)
    write_day("b.csv", 1)
    Path("s.toml").write_text(f'{SETTINGS}data = ["a.csv", "b.csv"]\n')
    [run] = runs_of(cli("study s.toml --json"))
    [row] = read_table(Path("runs/s/report/estimates.csv"))
    summary = json.loads(Path(run["path"], "summary.json").read_text())
    assert (row["Log"], float(row["Policy"])) == ("a.csv + b.csv", summary["observed_mean"])
    assert "Nothing is left" in cli("study s.toml --plan")

    cli(f"train --data b.csv a.csv {FLAGS} --out alone")
    assert same_weights(dropac.load(run["path"]), dropac.load("alone"))

    write_day("b.csv", 1, seed=1)
    assert "did not learn from a.csv + b.csv as it is read now" in cli.error("study s.toml")


def test_an_environment_may_follow_the_log(cli):
    write_day("a.csv", 0)
    assert "Nowhere" in cli.error(f"train --data a.csv Nowhere-v0 {FLAGS}")
    assert "no file or local Minari dataset 'c.csv'" in cli.error(f"train --data a.csv c.csv {FLAGS}")
