"""A short rule that imitates a policy: a tree of depth 3 or less, whose conditions read in the table's own terms."""

from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dropac.data.logs.log import Log
from dropac.inference.fields import Column, column_name

DEPTH = 3
_MOST_ROWS = 50_000
_MOST_CATEGORIES = 30
_LEAST_SHARE = 0.01
"""Of the rows in a branch, and of the variety in the actions that a split removes."""
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Condition(NamedTuple):
    """A range of one column's values, or all values outside it. For categories, the range is one index."""

    column: int
    low: float = -np.inf
    """Not included."""
    high: float = np.inf
    gaps: bool = False
    """Whether a missing value meets it."""
    outside: bool = False

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the [rows, columns] values that meet it."""
        cells = values[:, self.column]
        inside = (cells > self.low) & (cells <= self.high)
        return np.where(np.isnan(cells), self.gaps, inside != self.outside)

    def in_words(self, log: Log) -> str:
        column = log.schema.observation_columns[self.column]
        name = spelled(log, column)
        if column.categories is not None:
            labels = [label or "missing" for label in column.categories]
            if self.outside and len(labels) == 2:
                return f"{name} is {labels[1 - int(self.high)]}"
            return f"{name} is {'not ' * self.outside}{labels[int(self.high)]}"
        if self.low >= self.high:
            return f"{name} is missing"
        if np.isinf([self.low, self.high]).all():
            return f"{name} is not missing"
        span = self._range_in_words(name, column, log.values[:, self.column])
        return f"({span} or missing)" if self.gaps and column.has_gaps else span

    def _range_in_words(self, name: str, column: Column, cells: np.ndarray) -> str:
        inside = cells[(cells > self.low) & (cells <= self.high)]
        if len(inside) and inside.min() == inside.max() and inside[0] % 1 == 0:
            return f"{name} is {_cell_in_words(column, inside[0])}"
        low, high = (_cell_in_words(column, end) if np.isfinite(end) else None for end in (self.low, self.high))
        return f"{low} < {name} ≤ {high}" if low and high else f"{name} > {low}" if low else f"{name} ≤ {high}"


class Branch(NamedTuple):
    conditions: tuple[Condition, ...]
    actions: np.ndarray
    """Discrete actions' indices, from the most to the least wanted; or one continuous action."""

    def rows(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows that meet every condition."""
        return np.logical_and.reduce([np.ones(len(values), bool), *(each.holds(values) for each in self.conditions)])


def fit_rule(log: Log, rows: np.ndarray, actions: np.ndarray, count: int | None) -> list[Branch]:
    """Returns the rule that comes close to a policy in these rows. It reads no reward.

    `actions` has one entry for each of `rows`: an index among `count` labels or, if that is None, an array of numbers.
    """
    sample = np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]
    values, actions = log.values[rows[sample]], actions[sample]
    sources, features = _features(log, values)
    # Scaled so that every dimension counts, and so that the least gain of a split has no unit.
    targets = actions if count else (actions - actions.mean(0)) / (actions.std(0) + 1e-12)
    kind = DecisionTreeClassifier if count else DecisionTreeRegressor
    variety = 1 - np.square(np.bincount(actions) / len(actions)).sum() if count else 1
    limits = {"max_depth": DEPTH, "min_samples_leaf": _LEAST_SHARE, "min_impurity_decrease": _LEAST_SHARE * variety}
    tree = kind(**limits, random_state=0).fit(features, targets).tree_

    def branches(node: int, parent: Branch) -> list[Branch]:
        inside = parent.rows(values)
        own = parent._replace(actions=_preference(actions[inside], count) if inside.any() else parent.actions)
        if tree.children_left[node] < 0:
            return [own]
        column, category = sources[tree.feature[node]]
        sides = _sides(column, category, tree.threshold[node], tree.missing_go_to_left[node], values[inside])
        children = zip((tree.children_left[node], tree.children_right[node]), sides, strict=True)
        found = [each for child, side in children for each in branches(child, _narrowed(own, side))]
        decisive = slice(1 if count and log.available is None else None)
        return [own] if all((each.actions[decisive] == own.actions[decisive]).all() for each in found) else found

    return branches(0, Branch((), actions[0]))


def rule_actions(rule: list[Branch], values: np.ndarray, masks: np.ndarray | None, discrete: bool) -> np.ndarray:
    """Returns the rule's action in each row. Where `masks` closes a branch's action, its next one is taken."""
    actions = np.array([branch.actions for branch in rule])
    branch_of = np.argmax([branch.rows(values) for branch in rule], 0)
    if not discrete:
        return actions[branch_of]
    if masks is None:
        return actions[branch_of, 0]
    return actions[branch_of, np.take_along_axis(masks, actions[branch_of], 1).argmax(1)]


def spelled(log: Log, column: Column) -> str:
    """Returns a column's name as the table has it."""
    name = next((each for each in log.column_names if column_name(each) == column.source), column.source)
    return name if column.source == column.name else f"the {column.date_part} of {name}"


def rounded_between(low: float, high: float) -> float:
    """Returns the number with the fewest digits from `low` up to, but not including, `high`."""
    first = -int(np.log10(max(abs(low), abs(high), 1e-300))) - 1
    ends = (round(float(end), digits) for digits in range(first, first + 17) for end in (low, (low + high) / 2))
    return next((end for end in ends if low <= type(low)(end) < high), float(low))


def _features(log: Log, values: np.ndarray) -> tuple[list[tuple[int, int | None]], np.ndarray]:
    """Returns the column and category of each feature, and the features: the numbers, and the commonest categories."""
    sources: list[tuple[int, int | None]] = []
    for place, column in enumerate(log.schema.observation_columns):
        if column.categories is None:
            sources.append((place, None))
        else:
            counts = np.bincount(values[:, place].astype(int).clip(0))
            sources += [(place, index) for index in np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES].tolist()]
    features = [values[:, place] if index is None else values[:, place] == index for place, index in sources]
    return sources, np.column_stack(features)


def _sides(
    column: int, category: int | None, threshold: float, gaps_go_left: bool, values: np.ndarray
) -> tuple[Condition, Condition]:
    """Returns the conditions of a split's left and right child."""
    if category is not None:
        return Condition(column, category - 1, category, outside=True), Condition(column, category - 1, category)
    cells = values[:, column]
    below, above = cells[cells <= threshold], cells[cells > threshold]
    if len(below) and len(above):
        threshold = rounded_between(below.max(), above.min())
    return Condition(column, high=threshold, gaps=bool(gaps_go_left)), Condition(
        column, threshold, gaps=not gaps_go_left
    )


def _narrowed(branch: Branch, new: Condition) -> Branch:
    """Adds a condition, joined with any earlier one on its column that it makes narrower."""
    kept = []
    for old in branch.conditions:
        if old.column != new.column or new.outside:
            kept.append(old)
        elif not old.outside:
            new = Condition(new.column, max(old.low, new.low), min(old.high, new.high), old.gaps and new.gaps)
    return branch._replace(conditions=(*kept, new))


def _preference(actions: np.ndarray, count: int | None) -> np.ndarray:
    if count:
        return np.argsort(-np.bincount(actions, minlength=count), kind="stable")
    return np.array([float(f"{each:.3g}") for each in actions.mean(0)]).clip(actions.min(0), actions.max(0))


def _cell_in_words(column: Column, value: float) -> str:
    if column.date_part == "day":
        return str(np.datetime_as_string(column.decode(np.array([value], float))[0], "D" if value % 1 == 0 else "m"))
    if column.date_part == "weekday":
        return _WEEKDAYS[int(value) - 1]
    return f"{value:z,.15g}"
