"""A policy finds the rows that it was trained on in a table that has been rounded or edited since."""

import numpy as np
import pandas as pd
import pytest

import dropac
from dropac.data.logs.fingerprints import NOT_FOUND, remember, seen_episodes


def table(seed=0, columns=10, rows=2000):
    rng = np.random.default_rng(seed)
    cells = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("obs_")
    cells["obs_town"] = rng.choice(["north", "south"], rows)
    return cells.assign(action=rng.integers(2, size=rows), reward=1.0 * (rng.random(rows) < 0.3))


def read(cells):
    return dropac.read_log(cells, one_step=True, propensity="uniform")


EDITS = {
    "rounded": lambda cells: cells.round(3),
    "other units": lambda cells: cells.assign(obs_1=100 * cells.obs_1),
    "renamed category": lambda cells: cells.replace("north", "up north"),
    "some gaps": lambda cells: cells.assign(obs_0=cells.obs_0.where(cells.obs_0 < 1)),
}
ORDERS = {"kept": lambda cells: cells, "filtered and shuffled": lambda cells: cells.sample(frac=0.7, random_state=0)}


@pytest.mark.parametrize("columns", [3, 20])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("edit", EDITS)
def test_edited_rows_are_paired_with_their_originals(edit, order, columns):
    original = table(columns=columns)
    edited = ORDERS[order](EDITS[edit](original))
    seen = seen_episodes(read(edited), [remember(read(original))], are_scored=True)
    paired = seen.edited != NOT_FOUND
    assert seen.episodes.mean() > 0.98 and not seen.doubts
    assert (seen.edited == edited.index)[paired].mean() > 0.99


def test_rows_that_kept_their_order_are_found_when_every_column_has_changed():
    original = table()
    edited = original.assign(**2 * original.select_dtypes(float).filter(like="obs"))
    seen = seen_episodes(read(edited), [remember(read(original))])
    assert (seen.edited == np.arange(2000)).all()


def test_only_the_training_part_of_an_edited_table_is_left_out():
    log = read(table())
    both = pd.concat([table().round(2), table(1, rows=500)])
    seen = seen_episodes(read(both), [remember(log.select(np.arange(1500)), log)])
    assert np.array_equal(seen.episodes, np.arange(2500) < 1500) and not seen.doubts


def test_rows_that_cannot_all_be_found_are_a_doubt():
    edited = table().round(0).sample(frac=1, random_state=0)
    assert seen_episodes(read(edited), [remember(read(table()))], are_scored=True).doubts


@pytest.mark.parametrize("columns", [0, 1, 3, 20])
@pytest.mark.parametrize(
    "design",
    [
        lambda cells: cells,
        lambda cells: cells.round(0),
        lambda cells: cells.sort_values(["action", "reward"]),
        lambda cells: cells.assign(action=cells.index % 2, reward=cells.index % 2),
    ],
)
def test_a_fresh_table_of_the_same_design_is_not_taken_for_the_old_one(design, columns):
    old, new = (read(design(table(seed, columns))) for seed in (0, 1))
    assert (seen_episodes(new, [remember(old)]).edited == NOT_FOUND).all()


def test_a_rounded_table_gives_the_held_out_value():
    cells = table(rows=600)
    cells["reward"] += cells.action * np.sign(cells.obs_0)
    policy = dropac.EnergyAC.from_log(read(cells)).learn().policy
    same, rounded = (
        dropac.ope.evaluate(read(each), policy, outcome_model="linear") for each in (cells, cells.round(3))
    )
    assert rounded.reliable and "learned from rows of this log" in rounded.notes[-1]
    assert np.array_equal(same.log_weights, rounded.log_weights)
