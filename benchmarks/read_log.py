"""Measures the time and peak memory of `read_log` on shuffled logs of several sizes.

python benchmarks/read_log.py [--rows 100000 1000000] [--format csv]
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


def make_log(path: Path, rows: int) -> None:
    # Imported here, so that the process that is measured does not hold it.
    import polars as pl

    rng = np.random.default_rng(0)
    episode, step = np.divmod(rng.permutation(rows), EPISODE_STEPS)
    columns = {
        "episode": episode,
        "step": step,
        **{f"obs_{index}": rng.random(rows) for index in range(FEATURES)},
        "action": rng.integers(4, size=rows),
        "reward": rng.random(rows),
        "action_prob": 0.25,
        "terminated": False,
        "truncated": step == EPISODE_STEPS - 1,
    }
    frame = pl.DataFrame(columns)
    {".csv": frame.write_csv, ".parquet": frame.write_parquet, ".jsonl": frame.write_ndjson}[path.suffix](path)


def peak_megabytes() -> float:
    # macOS counts bytes, and Linux kilobytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path) -> tuple[int, float, float]:
    start = time.perf_counter()
    log = read_log(path)
    return len(log), time.perf_counter() - start, peak_megabytes()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process keeps its peak memory for life, so each measurement needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=["csv", "parquet", "jsonl"], default="csv")
    arguments = parser.parse_args()
    print(f"{arguments.format}, {FEATURES + 7} columns; the imports alone take {peak_megabytes():.0f} MB")
    print(f"{'rows':>12} {'file MB':>9} {'seconds':>9} {'peak MB':>9}")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"log.{arguments.format}")
            in_new_process(make_log, path, rows)
            read, seconds, peak = in_new_process(measure, path)
            print(f"{read:>12,} {path.stat().st_size / 1e6:>9.0f} {seconds:>9.2f} {peak:>9.0f}")


if __name__ == "__main__":
    main()
