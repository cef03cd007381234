"""What a policy sees and does, described without Gymnasium."""

from typing import Any, NamedTuple

from dropac.errors import InputError
from dropac.inference.actions import Actions, actions_from_tree
from dropac.inference.observations import ObservationLayout


class Spaces(NamedTuple):
    observations: ObservationLayout
    actions: Actions

    def acting_in(self, env: "Spaces") -> "Spaces":
        """Returns a policy's spaces as they apply in an environment. Raises `InputError` if it cannot act there.

        A policy from a log knows only the range of the logged actions, so it accepts an environment with a wider one.
        """
        if self.observations.schema is None:
            actions = env.actions if self.actions == env.actions else None
        else:
            actions = self.actions.taken_by(env.actions)
        if actions is None or not self.observations.reads(env.observations):
            raise InputError(
                f"The policy is for {self}, but the environment has {env}. Use the environment that it was trained "
                "for; a log must have the environment's observation columns and its numbers for the actions."
            )
        return Spaces(self.observations, actions)

    def __str__(self) -> str:
        return f"{self.observations} and {self.actions}"

    def to_tree(self) -> dict[str, Any]:
        return {"observations": self.observations.to_tree(), "actions": self.actions.to_tree()}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Spaces":
        return cls(ObservationLayout.from_tree(tree["observations"]), actions_from_tree(tree["actions"]))
