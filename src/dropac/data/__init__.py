"""Where the learner's rows come from."""
