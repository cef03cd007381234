"""The time and peak memory of `dropac ope --report`, from a CSV file to the page. It needs a quiet machine.

python benchmarks/ope_report_speed.py [--hillstrom FILE] [--rows 1000000]

FILE is Kevin Hillstrom's e-mail trial (MineThatData, 2008), with its original columns.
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
from pyarrow import csv

NUMBERS, TEXTS = 40, 10
ACTIONS = np.array(["none", "letter", "call"])
HILLSTROM = "--column action=segment reward=visit --one-step --propensity uniform --policy rules:by_purchase "
HILLSTROM += "--obs recency history_segment history mens womens zip_code newbie channel"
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


def measure(log, flags, folder):
    started = time.perf_counter()
    command = [*COMMAND, "ope", log, *flags.split(), "--report", "page.html"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return [*(f"{each:.1f}" for each in seconds), f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hillstrom", type=Path)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000])
    options = parser.parse_args()
    print(hardware(), end="\n\n")
    table = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.py").write_text(RULES)
        if options.hillstrom:
            table.append(["Hillstrom", *measure(options.hillstrom.resolve(), HILLSTROM, folder), "30 s"])
        for rows in options.rows:
            # In another process, because a child's peak memory starts from its parent's.
            across_cores([partial(write_wide_trial, Path(folder, "wide.csv"), rows)])
            found = measure("wide.csv", "--one-step --propensity uniform --policy column:rule", folder)
            table.append([f"{rows:,} rows of {NUMBERS + TEXTS} columns", *found, "120 s, 3,000 MB"])
    print_table(["Log", "wall seconds", "processor seconds", "peak memory", "target"], table)


if __name__ == "__main__":
    main()
