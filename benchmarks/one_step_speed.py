"""The time and peak memory from a CSV file to a learned policy, its page and its explanation, on a quiet machine.

python benchmarks/one_step_speed.py [--hillstrom FILE] [--rows 1000000]

FILE is Kevin Hillstrom's e-mail trial (MineThatData, 2008), with its original columns.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import COMMAND, hardware, print_table
from one_step_learning import HILLSTROM_COLUMNS
from ope_report_speed import write_wide_trial

TRIAL = ["--one-step", "--propensity", "uniform"]


def measure(*arguments):
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return [*(f"{each:.1f}" for each in seconds), f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB"]


def commands(name, log, *flags):
    with tempfile.TemporaryDirectory() as run:
        return [
            [name, "`train`", *measure("train", "--data", log, *TRIAL, *flags, "--out", run)],
            [name, "`ope --report`", *measure("ope", log, "--policy", run, "--report", f"{run}/page.html")],
            [name, "`explain`", *measure("explain", run, log)],
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hillstrom", type=Path)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000])
    options = parser.parse_args()
    print(hardware(), end="\n\n")
    table = []
    if options.hillstrom:
        roles = ["--column", "action=segment", "reward=visit", "--obs", *HILLSTROM_COLUMNS]
        table += commands("Hillstrom", options.hillstrom, *roles)
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_wide_trial(Path(folder, "wide.csv"), rows)
            table += commands(f"{rows:,} rows of 50 columns", Path(folder, "wide.csv"))
    print_table(["Log", "Command", "wall seconds", "processor seconds", "peak memory"], table)
