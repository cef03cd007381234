"""The paper's theorems on tabular tasks, where both sides of each can be computed exactly."""
