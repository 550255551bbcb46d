"""Densities in NumPy, and the Stein tests on them, for the score test's tests and benchmark."""

import numpy as np
from score_verdicts import ScoredDraws

from truepost.score.assembly import build_families, map_errors_to_elements
from truepost.score.contrasts import find_contrasts
from truepost.score.hierarchy import Hierarchy
from truepost.score.sample import Layout, Sample
from truepost.score.smoothness import analyze_smoothness
from truepost.score.stein import run_stein_tests


class GaussianPosterior:
    """A normal distribution with unequal means and sds, and AR(1) correlations."""

    def __init__(self, size, rng, correlation=0.9):
        self.mean, self.sd = rng.normal(0, 20, size), rng.lognormal(0, 2, size)
        lags = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
        correlations = float(correlation) ** lags
        self.precision = np.linalg.inv(correlations) / np.outer(self.sd, self.sd)
        self._factor = self.sd[:, None] * np.linalg.cholesky(correlations)

    def __call__(self, points):
        gradients = (self.mean - points) @ self.precision
        return ((points - self.mean) * gradients).sum(axis=1) / 2, gradients

    def draw(self, count, rng):
        return self.transform(rng.normal(size=(count, len(self.mean))))

    def transform(self, standard_normal):
        return self.mean + standard_normal @ self._factor.T


def make_sample(log_density, points):
    """`points`, shaped (draw, coordinate), as the draws of one continuous variable named x."""
    size = points.shape[1]
    layout = Layout(np.full(size, "x"), np.arange(size), np.ones(size), np.zeros(size, bool))
    return Sample(log_density, layout, points, *log_density(points), np.zeros(points.shape, bool))


def run_statistics(log_density, points, seed=0, values=None):
    """`values`, shaped (draw, element), are the constrained draws if they differ from `points`."""
    values = points if values is None else values
    sample, rng = make_sample(log_density, points), np.random.default_rng(seed)
    hierarchy = Hierarchy(np.zeros(points.shape[1], bool), np.zeros_like(points), [], [])
    smoothness = analyze_smoothness(sample, rng)
    contrasts = find_contrasts(sample, {"x": values}, smoothness.is_irregular)
    stein = run_stein_tests(sample, smoothness, hierarchy, contrasts, rng)
    by_element = map_errors_to_elements(sample.layout, "x", values.shape[1], stein.errors)
    families = build_families(stein.tests, ["x"], {})
    return ScoredDraws(families, {"x": by_element}, (), {"x": values[None]})
