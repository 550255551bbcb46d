"""Compile a model once, and run chains on it."""

from truepost.sampling.sampler import Sampler

__all__ = ["Sampler"]
