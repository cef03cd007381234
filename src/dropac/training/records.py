"""What the loop yields."""

from typing import Any

Record = dict[str, Any]
"""One line of `metrics.jsonl`. Every record has a `step`, and a `kind`: episode, train or eval."""
