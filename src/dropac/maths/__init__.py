"""Equations that work on NumPy and JAX arrays alike."""
