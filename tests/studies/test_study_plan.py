import json
from pathlib import Path

import pytest

from dropac import config
from dropac.errors import InputError
from dropac.studies.execute import duration_in_words, seconds_on_cpu, seconds_on_gpu
from dropac.studies.plan import Plan, Tasks, folder_names
from dropac.studies.study import Study, read_assignments

PENDULUM = 'env = "Pendulum-v1"\n'
TASKS = Tasks()


def planned(source, *assignments):
    return Plan.of(Study.read(source, read_assignments(assignments)), Path("out"), TASKS).runs


def written(text, *assignments, **how):
    Path("s.toml").write_text(text, **{"encoding": "utf-8"} | how)
    return planned("s.toml", *assignments)


def settings(runs, *names):
    return {tuple(getattr(run.manifest.config, name) for name in names) for run in runs}


def paths(runs):
    return [run.job.folder.path.as_posix() for run in runs]


def test_the_paper_s_experiment(cli):
    runs = planned("paper")
    assert len({*paths(runs)}) == len(runs) == 180 and {run.job.goal for run in runs} == {1_000_000}
    assert {run.manifest.env for run in runs} == {"HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"}
    assert settings(runs, "hidden", "batch_size", "learning_rate") == {((256, 256), 256, 3e-4)}
    assert settings(runs, "algo", "target", "noise", "seed") == {
        (algo, target, noise, seed)
        for algo in ("ddpg", "td3", "sac")
        for target in ("td", "dr-separate")
        for noise in (None, "gaussian:0.5")
        for seed in range(5)
    }
    narrowed = planned("paper", "env=Hopper-v5", "algo=sac,TD3", "hidden=128,128")
    assert len(narrowed) == 40 and settings(narrowed, "hidden") == {((128, 128),)}
    assert "out/Hopper-v5_sac_dr-separate_gaussian-0.5/seed-4" in paths(narrowed)
    assert {*paths(narrowed)} < {*paths(runs)}


def test_several_built_in_studies_are_planned_and_nothing_is_written(cli):
    result = json.loads(cli("study noise equations corruption Quick --out all --steps 5000 --plan --json"))
    sizes = {study["out"]: len(study["runs"]) for study in result["studies"]}
    assert sizes == {"all/noise": 225, "all/equations": 40, "all/corruption": 120, "all/quick": 20}
    assert result["estimated_seconds"] > 0 and "CPU" in result["place"] and not Path("all").exists()
    words = cli("study quick --plan --set target=dr --set noise=none,gaussian:1,gaussian:2 --seeds 3")
    assert "3 runs of" in words and "rough estimate" in words and "none, gaussian:1, gaussian:2" in words


def test_variants_cross_the_grid(cli):
    methods = {("td", None), ("reward-model", None), ("dr", 1.0), ("dr", None), ("peng", None)}
    noises = (None, "gaussian:3", "gaussian:10")
    expected = {(*method, noise) for method in methods for noise in noises}
    assert settings(planned("noise"), "target", "eta", "noise") == expected
    assert settings(planned("noise", "variant=td,dr-eta-1"), "target", "eta") == {("td", None), ("dr", 1.0)}


def test_a_file_as_people_type_it(cli):
    text = (
        'Env = ["Pendulum-v1", "CartPole-v1"]\nSteps = 1e3\nseed = 7\nhidden = 8\nfinal-episodes = 2\n[Grid]\n'
        'Target = "Reward_Model"\nlearning-rate = [1e-3, 0.001]\neta = ["none"]\n'
        'noise = ["None", "gaussian:0.0", "Sign_Flip: 0.10", "sign-flip:0.1"]\n'
    )
    runs = written(text, encoding="utf-8-sig", newline="\r\n")
    assert len(runs) == 4 and {(run.job.goal, run.job.final_episodes) for run in runs} == {(1000, 2)}
    assert settings(runs, "seed", "hidden", "target", "eta") == {(7, (8,), "reward-model", None)}
    assert settings(runs, "algo", "noise") == {(a, n) for a in ("sac", "energy") for n in (None, "sign-flip:0.1")}


def test_a_setting_goes_to_the_runs_that_it_applies_to(cli):
    text = PENDULUM + '[grid]\nalgo = ["sac", "td3"]\nexploration_noise = [0.1, 0.3]\n'
    assert settings(written(text), "algo", "exploration_noise") == {("sac", 0.2), ("td3", 0.1), ("td3", 0.3)}
    assert len(written(text)) == 3 and len(written(text, "algo=sac")) == 1
    assert written(PENDULUM + 'algo = "td3"', "policy_tau=1", "action_entropy=-0.5")


def test_a_new_default_neither_blocks_a_study_nor_reaches_its_new_seeds(cli, monkeypatch):
    (first,) = written(PENDULUM + 'target = "peng"\ngamma = 0.9')
    first.prepare()
    monkeypatch.setitem(config._BY_TARGET, "peng", {"trace_lambda": 0.1})
    assert settings(planned("s.toml", "seeds=0,1"), "seed", "trace_lambda") == {(0, 0.7), (1, 0.7)}
    with pytest.raises(InputError, match=r"trace_lambda is 0\.7, not 0\.1"):
        planned("s.toml", "trace_lambda=0.1")
    with pytest.raises(InputError, match=r"gamma is 0\.9, not 0\.99"):
        written(PENDULUM + 'target = "peng"')


def test_a_study_of_an_earlier_release_goes_on(cli):
    (run,) = written('env = "Pendulum"\ntarget = "td"')
    run.prepare()
    file = run.job.folder.path / "config.json"
    stored = json.loads(file.read_text())
    assert stored["env"] == "Pendulum-v1"
    stored |= {"env": "Pendulum", "format_version": 2, "exploration_noise": 0.3}
    file.write_text(json.dumps({name: stored[name] for name in stored.keys() - {"given", "reward_unit"}}))
    assert settings(planned("s.toml", "seeds=0,1"), "reward_unit") == {(1.0,)}


def test_values_after_set():
    pairs = ["a=1e-3", "b=[[8,8],[4]]", 'c=["x, y"]', "d=x-v5,m:Y", "e=False", "F-g={g=3}", "h=[x, y]", "i=.5"]
    values = [0.001, [[8, 8], [4]], ["x, y"], ["x-v5", "m:Y"], False, {"g": 3}, ["x", "y"], 0.5]
    assert read_assignments(pairs) == dict(zip(["a", "b", "c", "d", "e", "f_g", "h", "i"], values, strict=True))


def test_no_name_escapes_or_meets_another():
    texts = ["../../x", "..", "/etc/x", "a/b", "a:b", "a b", "A B", "a\\b", "\0", "η" * 300, "η" * 301, "dr, η = 1"]
    names = folder_names([{"env": "E", "variant": text} for text in texts])
    assert len({name.casefold() for name in names}) == len(texts) and names[-1] == "E_dr-η-1"
    assert all(len(name.encode()) < 200 and ".." not in name and not {*name} & {*"/\\:\0 "} for name in names)
    assert folder_names([{"env": "../m:E", "tau": 0.5, "hidden": [8, 4]}]) == ["m-E_hidden-8x4_tau-0.5"]


@pytest.mark.parametrize("first", [0, 1])
def test_shards_share_out_every_run_once(cli, first):
    def listed(flags):
        studies = json.loads(cli(f"study quick equations --set env=Pendulum-v1 --plan --json {flags}"))["studies"]
        return [run["path"] for study in studies for run in study["runs"]]

    shares = [listed(f"--shard {index}/3") for index in range(first, first + 3)]
    assert sorted(path for share in shares for path in share) == sorted(listed(""))
    assert sorted(map(len, shares)) == [13, 13, 14]


def test_the_estimate_follows_the_work(cli):
    small, large = (planned("quick", "steps=1000000", f"hidden={units},{units}") for units in (32, 1024))
    assert seconds_on_cpu(large, 2) > 10 * seconds_on_cpu(small, 2)
    # With cores to spare, members of one program cost nothing more, and a second program as much again.
    one, many, two = (
        seconds_on_gpu(planned("quick", "steps=100000000", "target=dr", more), 1000)
        for more in ("tau=0.01", "tau=0.01,0.02,0.03", "window=2,4")
    )
    assert many == pytest.approx(one) and two > one
    assert [*map(duration_in_words, (50, 600, 9000, 400_000))] == ["50 seconds", "10 minutes", "2 hours", "5 days"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "names no environment"),
        ("env = Pendulum", "", "not TOML"),
        ('env = "Pendulm-v1"', "", "Did you mean"),
        ('env = "nowhere:Thing"', "", "Cannot import 'nowhere'"),
        ("env = 3", "", "env must be text"),
        ('env = ["Pendulum-v1", "CartPole-v1"]\nalgo = "sac"', "", "with env CartPole-v1: SAC needs continuous"),
        (PENDULUM + "stepz = 5", "", "Did you mean 'steps'"),
        (PENDULUM + "seeds = 5", "", "seeds = [0, 1, 2]"),
        (PENDULUM + "seeds = [1, 1]", "", "once only"),
        (PENDULUM + 'data = "log.csv"', "", "no file or local Minari dataset 'log.csv'"),
        (PENDULUM + 'obs = "age"', "", "obs says how to read a log"),
        (PENDULUM + "eval_episodes = 0", "", "eval_every = 0"),
        (PENDULUM + 'schedule = "soon"', "", "linear:UPDATES"),
        (PENDULUM + 'eval_env = "CartPole-v1"', "", "The policy is for"),
        (PENDULUM + '[grid]\nnoise = ["none", "gausian:1"]', "", "Did you mean 'gaussian'"),
        (PENDULUM + '[grid]\nnoise = ["sign-flip:3"]', "", "between 0 and 1"),
        (PENDULUM + "[grid]\ngamma = [0.9, 9]", "", "gamma must be between 0 and 1"),
        (PENDULUM + "[grid]\ngamma = []", "", "lists no values"),
        (PENDULUM + "[grid]\nhidden = [8, 4]", "", "[[8, 4]] or [[8], [4]]"),
        (PENDULUM + "[grid]\nsteps = [8, 4]", "", "Move it above"),
        (PENDULUM + "tau = 0.1\n[grid]\ntau = [0.2]", "", "both above [grid] and in it"),
        (PENDULUM + "[[variant]]\ntau = 0.1", "", "needs a name"),
        (PENDULUM + '[grid]\ntau = [0.2]\n[[variant]]\nname = "a"\ntau = 0.1', "", "set by a variant"),
        (PENDULUM + '[[variant]]\nname = "a"\ntau = 0.1', "--set tau=0.2", "set by a variant"),
        (PENDULUM + '[[variant]]\nname = "a"', "--set variant=b", "It has: a"),
        (
            PENDULUM + "".join(f"{n} = {[*range(1, 1001)]}\n" for n in ("n_envs", "window", "rounds")),
            "",
            "the limit is",
        ),
        (PENDULUM + "exploration_noise = 0.3", "--steps 5", "exploration_noise has no effect"),
        (PENDULUM, "--set algo=sac,td3 rounds=8", "rounds has no effect"),
        (
            PENDULUM + '[[variant]]\nname = "a"\neta = 0\n[[variant]]\nname = "b"\ntarget = "td"\neta = 0',
            "",
            "variant b: eta has no effect",
        ),
        (PENDULUM, "--set gamma", "NAME=VALUE"),
        (PENDULUM, "--steps 0", "steps must be 1 or more"),
        (PENDULUM, "--shard 3/2", "I/N"),
        (PENDULUM, "--device cuda", "no cuda device"),
        (PENDULUM, "s.toml", "would share"),
        (PENDULUM, "papr", "Did you mean 'paper'"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, text, flags, message):
    Path("s.toml").write_text(text)
    assert message in cli.error(f"study s.toml {flags}")
    assert not Path("runs").exists()
