"""The flags that say how to read a log."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from dropac.checks import checked
from dropac.cli.options import FLAT, Switch
from dropac.cli.output import say
from dropac.errors import InputError

if TYPE_CHECKING:
    from dropac.data.logs.log import Log

Repeatable = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]


@dataclass(frozen=True)
class LogOptions:
    """How to read the log."""

    column: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="NAME=YOURS...")] = ()
    """Your own name for a standard column, as in reward=click."""
    obs: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="GLOB...")] = ()
    """The observation columns, as names or patterns."""
    categorical: Annotated[Repeatable, FLAT, tyro.conf.arg(metavar="GLOB...")] = ()
    """Columns whose numbers are categories."""
    one_step: Annotated[Switch, FLAT] = False
    """Each row is an episode of its own."""
    ends: Annotated[Literal["terminated", "truncated"] | None, FLAT] = None
    """How episodes with no flag ended."""
    time_limit: Annotated[int | None, FLAT] = None
    """Episodes of this many steps were cut by a time limit."""
    actions: Annotated[Literal["discrete", "continuous"] | None, FLAT] = None
    """The kind of action. By default, whole numbers and text are discrete."""
    decimal: Annotated[Literal[".", ","] | None, FLAT] = None
    """The decimal mark, where a CSV file leaves it open."""
    encoding: Annotated[str | None, FLAT, tyro.conf.arg(metavar="NAME")] = None
    """The encoding of a text file that is not UTF-8, such as cp1252."""

    @classmethod
    def among(cls, options: dict[str, Any]) -> "LogOptions":
        """Removes the log's options from `options`. A TOML file may give a repeatable one as text or as a list."""
        own = {field.name: options.pop(field.name) for field in fields(cls) if field.name in options}
        for name in own.keys() & {"column", "obs", "categorical"}:
            if not isinstance(own[name], tuple):
                own[name] = (checked(name, [own[name]] if isinstance(own[name], str) else own[name], tuple[str, ...]),)
        return cls(**own)

    def read(self, path: Path | str, late_rewards: bool) -> "Log":
        """Reads the log, and prints its notes."""
        from dropac.data.logs.read import read_log

        pairs, obs, categorical = (sum(groups, ()) for groups in (self.column, self.obs, self.categorical))
        for pair in pairs:
            if "=" not in pair:
                raise InputError(f"Write --column as NAME=YOURS, such as reward=click, not {pair!r}.")
        log = read_log(
            path,
            columns=dict(pair.split("=", 1) for pair in pairs),
            obs=obs,
            categorical=categorical,
            one_step=self.one_step,
            ends=self.ends,
            time_limit=self.time_limit,
            actions=self.actions,
            decimal=self.decimal,
            encoding=self.encoding,
            late_rewards=late_rewards,
        )
        for note in log.notes:
            say(f"note: {note}")
        return log


LogFlags = Annotated[LogOptions, tyro.conf.arg(name="log")]
