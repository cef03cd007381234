"""Measures, on a trained run, what each critic target does to bias and variance."""

from dropac.diagnostics.diagnosis import diagnose
from dropac.diagnostics.results import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
