"""What each critic target does to bias and variance, measured on a trained run."""

from dropac.diagnostics.diagnosis import diagnose
from dropac.diagnostics.results import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
