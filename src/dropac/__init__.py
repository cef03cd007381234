"""Doubly robust actor-critic for noisy rewards and off-policy data."""
