import json
import shutil

import pytest
from report_runs import results_of, scores_by_label, write_lines, write_monitor, write_run

from dropac.errors import InputError
from dropac.studies.report.runs import NoiseSetting


def labels(tmp_path, *settings):
    for at, options in enumerate(settings):
        write_run(tmp_path / str(at), at, **options)
    return [str(group.method) for group in results_of(tmp_path).groups]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([{}, {"eta": 1}, {"target": "peng"}, {"target": "td"}], ["SAC td", "SAC dr", "SAC dr, eta=1", "SAC peng"]),
        (
            [{"algo": "ddpg", "preset": "textbook"}, {"algo": "td3", "target": "dr-separate", "preset": "textbook"}],
            ["DDPG td", "TD3 dr-separate"],
        ),
        ([{"target": "td"}, {"preset": "textbook"}], ["SAC td", "SAC td, textbook preset"]),
        ([{"gamma": 0.9}, {"gamma": 0.9, "target": "td"}], ["SAC td", "SAC dr"]),
        ([{"window": 16}, {"window": 3}], ["SAC dr, window=3", "SAC dr, window=16"]),
        ([{}, {"device": "cpu", "eval_every": 0, "log_every": 5, "tensorboard": True}], ["SAC dr"]),
        ([{}, {}, {"steps": 2000}], ["SAC dr", "SAC dr, 2,000 steps"]),
        ([{"env": "A-v0"}, {"env": "B-v0", "steps": 2000}], ["SAC dr", "SAC dr"]),
        ([{}, {"env": "B-v0", "defaults": {"learning_starts": 5000}}], ["SAC dr", "SAC dr"]),
        ([{}, {"gamma": 0.99}, {"gamma": 0.9}], ["SAC dr", "SAC dr, gamma=0.9"]),
        ([{"defaults": {"tau": 0.5}}, {"defaults": {"tau": 0.5}, "eta": 1}], ["SAC dr", "SAC dr, eta=1"]),
        ([{}, {"defaults": {"tau": 0.5}}], ["SAC dr, tau=0.02", "SAC dr, tau=0.5"]),
        ([{}, {"learning_starts": 5000}], ["SAC dr", "SAC dr, learning_starts=5000"]),
        ([{}, {"steps": 500, "noise": "gaussian:1"}], ["SAC dr", "SAC dr, 500 steps"]),
        ([{"target": "custom"}, {"target": "custom"}], ["SAC custom, in 0", "SAC custom, in 1"]),
        ([{}, {"manifest": {"from_log": True}}], ["SAC dr", "SAC dr, from a log, then online"]),
        ([{"env": None}, {"env": None}], ["SAC dr, in 0", "SAC dr, in 1"]),
    ],
)
def test_labels_name_what_was_chosen_and_differs(tmp_path, settings, expected):
    assert labels(tmp_path, *settings) == expected


def labels_of_older_files(folder, *settings):
    labels(folder, *settings)
    for file in folder.rglob("config.json"):
        file.write_text(
            json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name != "given"})
        )
    return labels(folder)


def test_older_files_are_labelled_by_what_was_probably_given(tmp_path):
    discrete = {"algo": "energy", "n_critics": 1, "learning_rate": 5e-4}
    assert labels_of_older_files(tmp_path / "a", discrete, {"algo": "energy", "env": "Other-v0"}) == ["Energy dr"] * 2
    assert len(set(labels_of_older_files(tmp_path / "b", discrete, {"algo": "energy"}))) == 2
    assert labels_of_older_files(tmp_path / "c", {"target": "td"}, {"eta": 1}) == ["SAC td", "SAC dr, eta=1"]


def test_tasks_differ_by_their_arguments(tmp_path):
    for at, kwargs in enumerate([{"g": 1, "m": 2}, {"m": 2, "g": 1}, {"g": "1", "m": 2}]):
        write_run(tmp_path / str(at), at, env_kwargs=kwargs)
    found = {group.task: len(group.runs) for group in results_of(tmp_path).groups}
    assert found == {"Task-v0 (g=1, m=2)": 2, 'Task-v0 (g="1", m=2)': 1}


def test_an_id_without_its_version_is_the_same_task_and_a_module_is_not_imported(tmp_path):
    for seed, env in enumerate(["Pendulum", "Pendulum-v1", "nowhere:Thing"]):
        write_run(tmp_path, seed, env=env)
    results = results_of(tmp_path)
    assert {group.task: len(group.scored) for group in results.groups} == {"Pendulum-v1": 2, "nowhere:Thing": 1}
    assert results.score_kind == "evaluation"


def test_noise_sorts_by_level_and_level_zero_is_none():
    noises = map(NoiseSetting.of, ["gaussian:10", "gaussian:3.0", "gaussian:3", "gaussian:0", None, "gaussian:0:1"])
    assert [*map(str, sorted(set(noises)))] == ["no noise", "gaussian:3", "gaussian:10", "gaussian:0:1"]


def test_a_seed_counts_once_and_its_finished_copy_wins(tmp_path):
    write_run(tmp_path / "a", 0, stop=500)
    write_run(tmp_path / "b", 0, score=7.0)
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    results = results_of(tmp_path)
    assert results.groups[0].scores.tolist() == [7.0]
    assert [(each.path.parent.name, "repeats" in each.reason) for each in results.unscored] == [
        ("a", True),
        ("c", True),
    ]


def test_overlapping_paths_and_links_find_each_run_once(tmp_path):
    folder = write_run(tmp_path / "a" / "deep" / "down")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "loop").symlink_to(tmp_path)
    results = results_of(tmp_path / "links", tmp_path / "a", folder.path)
    assert (len(results.runs), results.unscored) == (1, [])


def test_unfinished_failed_and_damaged_runs_are_listed_and_not_scored(tmp_path):
    write_run(tmp_path, 0, score=5.0, returns=[float("nan"), 1])
    with write_run(tmp_path, 1, stop=400).metrics.open("a") as killed:
        killed.write('{"kind": "episode", "st')
    failed = write_run(tmp_path, 2, stop=0)
    failed.metrics.unlink()
    failed.timing.unlink()
    write_run(tmp_path, 3, stop=700).summary.write_text(json.dumps({"steps": 500, "mean": 99.0}))
    write_run(tmp_path, 4).summary.write_text("{")
    write_run(tmp_path, 5, returns=[0, float("inf")], score=2.0)
    results = results_of(tmp_path)
    assert results.groups[0].scores.tolist() == [5.0]
    reasons = {path.name: reason for path, reason in results.unscored}
    expected = ["step 400 of 1,000", "no step", "step 700 of 1,000", "damaged", "not a finite number"]
    assert [words for seed, words in enumerate(expected, 1) if words not in reasons[f"seed-{seed}"]] == []


@pytest.mark.parametrize("other", [{"score": None}, {"eval_time_limit": 5}, {"manifest": {"eval_env": "Hard-v0"}}])
def test_all_are_scored_on_training_unless_all_had_the_same_evaluation(tmp_path, other):
    write_run(tmp_path / "a", returns=range(10), score=100.0)
    assert scores_by_label(tmp_path) == {"SAC dr": [100.0]}
    write_run(tmp_path / "b", returns=range(10, 20), target="td", **other)
    assert scores_by_label(tmp_path) == {"SAC dr": [8.5], "SAC td": [18.5]}
    assert results_of(tmp_path).score_kind == "training"


def test_a_run_from_a_log_is_drawn_from_its_evaluations(tmp_path):
    from_log = {"from_log": True, "offline": True}
    scored = write_run(tmp_path, 0, score=9.0, manifest=from_log)
    write_lines(scored.metrics, [{"kind": "eval", "step": 500, "mean": 4.0}])
    estimated = write_run(tmp_path, 1, score=None, manifest=from_log)
    write_lines(estimated.metrics, [{"kind": "eval", "step": 500, "observed_mean": 1.0, "logged_mean": 0.5}])
    results = results_of(tmp_path)
    assert (str(results.groups[0].method), results.score_kind) == ("SAC dr", "evaluation")
    assert (results.runs[0].steps.tolist(), results.runs[0].returns.tolist()) == ([500, 1000], [4, 9])
    assert "dropac ope" in results.unscored[0].reason


def test_a_vector_environments_files_are_one_run(tmp_path):
    write_monitor(tmp_path / "sac" / "0.monitor.csv", [1, 3], start=1000.0)
    write_monitor(tmp_path / "sac" / "1.monitor.csv", [2, 4], start=1000.5)
    (run,) = results_of(tmp_path).runs
    assert (run.returns.tolist(), run.steps.tolist()) == ([1, 2, 3, 4], [200, 200, 400, 400])
    assert run.seconds.tolist() == [1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["sac/seed-0/monitor.csv", "sac/seed-1/monitor.csv"], {"SB3 sac": 2}),
        (["sac/Task-v0_1/0.monitor.csv", "sac/Task-v0_2/0.monitor.csv"], {"SB3 sac": 2}),
        (["SAC_1/monitor.csv", "SAC_2/monitor.csv"], {"SB3 SAC": 2}),
        (["sac/0.monitor.csv", "sac/1.monitor.csv"], {"SB3 sac": 2}),
        (["sac_seed0.monitor.csv", "sac_seed1.monitor.csv", "td3_seed0.monitor.csv"], {"SB3 sac": 2, "SB3 td3": 1}),
        (["batch_64/monitor.csv", "batch_128/monitor.csv"], {"SB3 batch_64": 1, "SB3 batch_128": 1}),
        (["a/sac/1/monitor.csv", "b/sac/2/monitor.csv"], {"SB3 a/sac": 1, "SB3 b/sac": 1}),
    ],
)
def test_paths_say_which_monitor_files_are_seeds_of_one_method(tmp_path, names, expected):
    for at, name in enumerate(names):
        write_monitor(tmp_path / name, [0, 1, 2 + at], start=1000.0 * at)
    assert {label: len(scores) for label, scores in scores_by_label(tmp_path).items()} == expected


def test_monitor_runs_are_pooled_by_length_and_a_repeat_counts_once(tmp_path):
    for seed, returns in enumerate([range(10), range(1, 10), range(4), range(10)]):
        write_monitor(tmp_path / "sac" / str(seed) / "monitor.csv", returns, start=1000.0 * seed)
    assert scores_by_label(tmp_path) == {"SB3 sac": [8.5, 8.5], "SB3 sac, 400 steps": [3.0]}


def test_a_monitor_file_with_no_id_takes_it_from_its_path(tmp_path):
    write_monitor(tmp_path / "sac_Hopper-v5" / "monitor.csv", [1], env="None")
    assert results_of(tmp_path).runs[0].task == "Hopper-v5"


HEAD = '#{"t_start": 12.5, "env_id": "Task-v0"}\n'


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{HEAD}R,L,T\r\n\r\n-1.5,100,1\r\n,,\r\n2.5,50,2\r\n",
        f"{HEAD}t\tis_success\tr\tl\n1\tTrue\t-1.5\t100\n2\tFalse\t2.5\t50",
        '"#{""t_start"": 12.5";" ""env_id"": ""Task-v0""}";\nr;l;t\n-1,5;100;1\n2,5;50;2\n',
    ],
)
def test_monitor_files_as_people_save_them(tmp_path, text):
    (tmp_path / "Monitor.CSV").write_bytes(text.encode())
    (run,) = results_of(tmp_path / "Monitor.CSV").runs
    assert (run.task, run.returns.tolist(), run.steps.tolist()) == ("Task-v0", [-1.5, 2.5], [100, 150])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("r,l,t\n1,1,1\n", "first line"),
        (f"{HEAD}r,t\n1,1\n", "columns r, l and t"),
        (f"{HEAD}r,l,t\n1,1,1\nnan,1,2\n", "Row 4, column 'r'"),
        (f"{HEAD}r,l,t\n1,0,1\n", "whole number"),
        (f"{HEAD}r;l;t\n1;1.000;1\n", "whole number"),
        (f"{HEAD}r;l;t\n1,234;1;0.5\n", "thousands separator"),
        (f"{HEAD}r,l,t\n1,5,10,2\n", "Row 3 has more cells"),
        (f"{HEAD}r,l,t\n1,1,5\n1,1,1\n", "backwards"),
    ],
)
def test_a_broken_monitor_file_names_its_fault(tmp_path, text, cause):
    (tmp_path / "monitor.csv").write_text(text)
    with pytest.raises(InputError, match=rf"monitor\.csv.*{cause}"):
        results_of(tmp_path)
