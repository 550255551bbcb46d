"""Diagnosis of defects in a PyMC model."""

from truepost.diagnosis.linting import lint

__all__ = ["lint"]
