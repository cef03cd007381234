"""Logs of decisions: reading, checking and writing them."""
