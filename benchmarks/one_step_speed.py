"""The time and peak memory from a CSV file to a rule's page, a learned policy, its page and its explanation.

python benchmarks/one_step_speed.py [--hillstrom FILE] [--rows 1000000]

FILE is Kevin Hillstrom's e-mail trial (MineThatData, 2008), with its original columns. It needs a quiet machine.
"""

import argparse
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import COMMAND, across_cores, hardware, print_table
from one_step_learning import HILLSTROM_COLUMNS
from pyarrow import csv

NUMBERS, TEXTS = 40, 10
ACTIONS = np.array(["none", "letter", "call"])
RULES = """
import numpy as np

def by_purchase(mens):
    return np.where(mens == 1, "Mens E-Mail", "Womens E-Mail")
"""


def write_wide_trial(path, rows):
    """Writes a trial of 50 columns with gaps, in which the best action depends on two of them, and a rule's column."""
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((NUMBERS, rows), np.float32).round(3)
    codes = [rng.integers(count, size=rows) for count in np.geomspace(2, 2000, TEXTS).astype(int)]
    action = rng.integers(len(ACTIONS), size=rows)
    best = (numbers[0] > 0) * (1 + codes[0])
    rate = 0.2 + 0.1 * np.tanh(numbers[1] * numbers[2]) + 0.05 * np.sin(numbers[3:10]).mean(0) + 0.1 * (action == best)
    table = {f"obs_number_{i}": pa.array(each, mask=rng.random(rows) < 0.05) for i, each in enumerate(numbers)}
    table |= {f"obs_text_{i}": np.char.add("kind ", each.astype(str)) for i, each in enumerate(codes)}
    table |= {"action": ACTIONS[action], "reward": 1 * (rng.random(rows) < rate), "rule": ACTIONS[best]}
    csv.write_csv(pa.table(table), path)


def measure(arguments, folder):
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return [*(f"{each:.1f}" for each in seconds), f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB"]


def measure_commands(name, log, rule, *roles):
    reading = ["--one-step", "--propensity", "uniform", *roles]
    commands = {
        "`ope --report`, a rule": ["ope", log, *reading, "--policy", rule, "--report", "rule.html"],
        "`train`": ["train", "--data", log, *reading, "--out", "run"],
        "`ope --report`, the learned policy": ["ope", log, "--policy", "run", "--report", "policy.html"],
        "`explain`": ["explain", "run", log],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.py").write_text(RULES)
        return [[name, command, *measure(arguments, folder)] for command, arguments in commands.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hillstrom", type=Path)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000])
    options = parser.parse_args()
    print(hardware(), end="\n\n")
    table = []
    if options.hillstrom:
        roles = ["--column", "action=segment", "reward=visit", "--obs", *HILLSTROM_COLUMNS]
        table += measure_commands("Hillstrom", options.hillstrom.resolve(), "rules:by_purchase", *roles)
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "wide.csv")
            # In another process, because a child's peak memory starts from its parent's.
            across_cores([partial(write_wide_trial, log, rows)])
            table += measure_commands(f"{rows:,} rows of {NUMBERS + TEXTS} columns", log, "column:rule")
    print_table(["Log", "Command", "wall seconds", "processor seconds", "peak memory"], table)


if __name__ == "__main__":
    main()
