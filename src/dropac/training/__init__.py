"""The loop that feeds the learner. It yields records and touches no file."""
