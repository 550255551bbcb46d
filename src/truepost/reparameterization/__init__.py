"""Rewrite a PyMC model into one with the same posterior that NUTS samples better."""

from truepost.reparameterization.candidates import find_repairable_variables

__all__ = ["find_repairable_variables"]
