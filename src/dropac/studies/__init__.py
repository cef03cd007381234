"""Grids of runs: plan, execute, aggregate and report."""
