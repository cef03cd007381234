"""Times every feature through the command line and through Python, small and ten times larger.

    python benchmarks/features.py [FEATURE ...]

Run it on an idle machine. A command's time is its whole process's, and Python's is the call's alone. The compilation
cache starts empty, and an untimed small command fills it. One `ope` computes every estimator.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
from harness import HERE, hardware, print_table, wall_seconds
from one_step_speed import write_wide_trial

import dropac
from dropac.studies.report import write_report

TASK = "Hopper-v5"
SIZES = (1, 10)


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def fresh(name):
    return Path(tempfile.mkdtemp(dir="."), name)


def copy_of_run():
    return shutil.copytree("run", fresh("run"))


def record(size, path):
    dropac.write_log(dropac.collect("run", TASK, episodes=50 * size), path)


def log_of(size, suffix):
    path = Path(f"log-{size}.{suffix}")
    if not path.exists():
        record(size, path)
    return path


def predict(size):
    policy, observation = dropac.load("run"), np.ones(11)
    return "10,000 calls", None, lambda: [policy.predict(observation) for _ in range(10_000 * size)]


def train(size, env=TASK, agent="SAC", **settings):
    steps = 10_000 * size
    flags = " ".join(f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in settings.items())
    line = f"train {env} {flags} --steps {steps} --out {fresh('run')}"
    return "10,000 steps", line, lambda: getattr(dropac, agent)(env, seed=0, out=fresh("run"), **settings).learn(steps)


def resume(size):
    line, run = f"resume {copy_of_run()} --steps {10_000 + 1000 * size}", copy_of_run()
    return "1,000 more steps", line, lambda: dropac.resume(run).learn(1000 * size)


def evaluate(size):
    return "10 episodes", f"evaluate run --episodes {10 * size}", lambda: dropac.SAC.load("run").evaluate(10 * size)


def collect(size):
    line = f"collect run --episodes {50 * size} --out {fresh('log.parquet')}"
    return "50 episodes", line, lambda: record(size, fresh("log.parquet"))


def reading(suffix):
    def read(size):
        path = log_of(size, suffix)
        return "those episodes", None, lambda: dropac.read_log(path)

    return read


def ope(size):
    path = log_of(size, "parquet")
    return "those episodes", f"ope {path} --policy run --gamma 0.99", lambda: dropac.ope.evaluate(path, "run", 0.99)


def offline(size):
    path, steps = log_of(size, "parquet"), 1000 * size
    line = f"train --data {path} --algo td3 --steps {steps} --out {fresh('run')}"
    return (
        "those episodes, 1,000 updates",
        line,
        lambda: dropac.TD3.from_log(path, seed=0, out=fresh("run")).learn(steps),
    )


def offline_until_done(size):
    path = log_of(size, "parquet")
    line = f"train --data {path} --out {fresh('run')}"
    return "those episodes", line, lambda: dropac.SAC.from_log(path, seed=0, out=fresh("run")).learn()


def table_of(size):
    """A one-step table, and the run that learned from it."""
    path, run = Path(f"table-{size}.csv"), Path(f"table-run-{size}")
    if not path.exists():
        write_wide_trial(path, 10_000 * size)
        learn_table(path, run)
    return path, run


def learn_table(path, out):
    dropac.EnergyAC.from_log(dropac.read_log(path, one_step=True, propensity="uniform"), seed=0, out=out).learn()


def train_table(size):
    path, _ = table_of(size)
    line = f"train --data {path} --one-step --propensity uniform --out {fresh('run')}"
    return "10,000 rows of 50 columns", line, lambda: learn_table(path, fresh("run"))


def ope_table(size):
    path, run = table_of(size)
    return "those rows", f"ope {path} --policy {run}", lambda: dropac.ope.evaluate(path, run)


def explain(size):
    path, run = table_of(size)
    return "those rows", f"explain {run} {path}", lambda: dropac.explain(run, path)


def diagnose(size):
    effort = size / 10
    return "effort 0.1", f"diagnose run --effort {effort}", lambda: dropac.diagnostics.diagnose("run", effort=effort)


def report(size):
    runs = fresh("runs")
    for seed in range(5 * size):
        copy = shutil.copytree("run/seed-0", runs / f"seed-{seed}", ignore=shutil.ignore_patterns("*.safetensors"))
        manifest = copy / "config.json"
        manifest.write_text(manifest.read_text().replace('"seed": 0', f'"seed": {seed}'))
    return "5 runs", f"report {runs} --out {fresh('report')}", lambda: write_report([runs], fresh("report"), "Runs")


FEATURES = {
    "predict": predict,
    "train": train,
    "late-rewards": partial(train, noise="late", late_rewards=True),
    "history": partial(train, history=4, smoothness=1),
    "action-delay": partial(train, action_delay=4),
    "safe-start": partial(train, warmup_policy="run"),
    "hindsight": partial(train, env="plants:Carriage"),
    "masks": partial(train, env="Taxi-v4", agent="EnergyAC"),
    "resume": resume,
    "evaluate": evaluate,
    "collect": collect,
    **{f"read-{suffix}": reading(suffix) for suffix in ("csv", "parquet", "jsonl")},
    "ope": ope,
    "offline": offline,
    "offline-until-done": offline_until_done,
    "train-table": train_table,
    "ope-table": ope_table,
    "explain": explain,
    "diagnose": diagnose,
    "report": report,
}


def start_up():
    yield "`--help`", "", f"{wall_seconds('--help', '.'):.2f}", "", "", ""
    for cache in ("cold", "warm"):
        line = f"train {TASK} --steps 200 --learning-starts 100 --out {fresh('run')}"
        yield f"start, {cache} cache", "200 steps", f"{wall_seconds(line, '.'):.2f}", "", "", ""


def timed(name):
    if line := FEATURES[name](1)[1]:
        wall_seconds(line, ".")
    cases = [FEATURES[name](size) for size in SIZES]
    commands = [f"{wall_seconds(line, '.'):.2f}" if line else "" for _, line, _ in cases]
    return name, cases[0][0], *commands, *(f"{seconds(call):.2f}" for _, _, call in cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    names = parser.parse_args().features
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(HERE)}
        rows = list(start_up())
        wall_seconds(f"train {TASK} --steps 10000 --out run", ".")
        rows += map(timed, names)
        print(f"{hardware()}; the small log has {len(dropac.read_log(log_of(1, 'parquet'))):,} rows")
    print_table(("seconds", "small is", "command", "×10", "Python", "×10"), rows)


if __name__ == "__main__":
    main()
