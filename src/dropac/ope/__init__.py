"""Off-policy evaluation: what a policy would earn, from a log of another's decisions."""

from dropac.ope.evaluation import evaluate
from dropac.ope.results import Estimate, Evaluation, Ranking

__all__ = ["Estimate", "Evaluation", "Ranking", "evaluate"]
