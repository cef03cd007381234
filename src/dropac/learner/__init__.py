"""One pure update, built from a policy, a critic target and their models."""
