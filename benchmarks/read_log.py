"""Measures the time and peak memory of `read_log` on shuffled logs of several sizes.

python benchmarks/read_log.py [--rows 100000 1000000] [--format csv] [--table]

With --table, the log is a business table of 50 columns: numbers with gaps, a date, and up to 30,000 categories.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dropac import read_log

EPISODE_STEPS = 200
FEATURES = 8


def episodes(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    episode, step = np.divmod(rng.permutation(rows), EPISODE_STEPS)
    return {
        "episode": episode,
        "step": step,
        **{f"obs_{index}": rng.random(rows) for index in range(FEATURES)},
        "action": rng.integers(4, size=rows),
        "reward": rng.random(rows),
        "action_prob": 0.25,
        "terminated": False,
        "truncated": step == EPISODE_STEPS - 1,
    }


def business_table(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    amounts = {f"obs_{i}": np.where(rng.random(rows) < 0.1 * (i % 2), np.nan, rng.random(rows)) for i in range(40)}
    labels = {
        f"obs_label_{count}": np.array([f"label {index}" for index in range(count)])[rng.integers(count, size=rows)]
        for count in (2, 5, 10, 20, 50, 30_000)
    }
    joined = np.datetime64("2020-01-01") + rng.integers(1500, size=rows)
    decision = {"action": rng.integers(4, size=rows), "reward": rng.random(rows), "action_prob": 0.25}
    return amounts | labels | {"obs_joined": joined} | decision


def make_log(path: Path, rows: int, is_table: bool) -> None:
    # Imported here, so that the process that is measured does not hold it.
    import polars as pl

    columns = (business_table if is_table else episodes)(np.random.default_rng(0), rows)
    frame = pl.DataFrame(columns, nan_to_null=True)
    {".csv": frame.write_csv, ".parquet": frame.write_parquet, ".jsonl": frame.write_ndjson}[path.suffix](path)


def peak_megabytes() -> float:
    # macOS counts bytes, and Linux kilobytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path, is_table: bool) -> tuple[int, float, float, float]:
    start = time.perf_counter()
    start_on_processor = time.process_time()
    log = read_log(path, one_step=is_table)
    return len(log), time.perf_counter() - start, time.process_time() - start_on_processor, peak_megabytes()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process keeps its peak memory for life, so each measurement needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=["csv", "parquet", "jsonl"], default="csv")
    parser.add_argument("--table", action="store_true")
    arguments = parser.parse_args()
    columns = 50 if arguments.table else FEATURES + 7
    print(f"{arguments.format}, {columns} columns; the imports alone take {peak_megabytes():.0f} MB")
    print(f"{'rows':>12} {'file MB':>9} {'seconds':>9} {'CPU s':>9} {'peak MB':>9}")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"log.{arguments.format}")
            in_new_process(make_log, path, rows, arguments.table)
            read, seconds, on_processor, peak = in_new_process(measure, path, arguments.table)
            print(f"{read:>12,} {path.stat().st_size / 1e6:>9.0f} {seconds:>9.2f} {on_processor:>9.2f} {peak:>9.0f}")


if __name__ == "__main__":
    main()
