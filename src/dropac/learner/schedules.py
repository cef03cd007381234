"""Learning rates that change with the number of critic updates."""

import optax

from dropac.config import Config
from dropac.errors import InputError


def learning_rate_schedule(config: Config) -> optax.Schedule:
    if config.schedule is None:
        return optax.constant_schedule(config.learning_rate)
    kind, _, updates = config.schedule.partition(":")
    if kind not in ("linear", "cosine") or not updates.isdecimal() or not 0 < int(updates) < 2**31:
        raise InputError(f"Cannot read the schedule {config.schedule!r}. Write linear:UPDATES or cosine:UPDATES.")
    if kind == "linear":
        return optax.linear_schedule(config.learning_rate, 0.0, int(updates))
    return optax.cosine_decay_schedule(config.learning_rate, int(updates))
