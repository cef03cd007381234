"""Learns a policy from a one-step log without overfitting, and explains what a policy does."""
