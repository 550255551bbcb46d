"""Assertions for a test suite. Each fails with the full report as its message.

The nominal false positive rate of each is 1 in 10,000. The seed is fixed by default, so results
are reproducible. Only a pass is accepted: an inconclusive verdict raises as well.
"""

from typing import TYPE_CHECKING, Any

from truepost.core.types import Seed

if TYPE_CHECKING:
    from truepost.calibration.report import Calibration
    from truepost.problem import Model
    from truepost.verdict import Report

__all__ = ["assert_calibrated", "assert_draws", "assert_posterior"]

ALPHA = 1e-4


def assert_posterior(model: Model, data: Any = None, *, seed: Seed = 0, **options: Any) -> Report:
    """Assert that sampling the model gives its true posterior.

    `options` are those of `check`, such as `sampler` and `reference`. `check` confirms a
    failure on fresh chains, so it needs no smaller alpha in CI.
    """
    __tracebackhide__ = True
    from truepost.api import check

    return _require_pass(check(model, data, seed=seed, **{"progress": False, **options}))


def assert_draws(draws: Any, reference: Any, *, alpha: float = ALPHA) -> Report:
    """Assert that draws from any sampler follow a `Posterior`, or a dict of SciPy distributions."""
    __tracebackhide__ = True
    from truepost.verdict import compare

    return _require_pass(compare(draws, reference, alpha))


def assert_calibrated(
    model: Model, data: Any = None, *, alpha: float = ALPHA, seed: Seed = 0, **options: Any
) -> Calibration:
    """Assert that the model passes simulation-based calibration. `options` are `calibrate`'s."""
    __tracebackhide__ = True
    from truepost.calibration.run import calibrate

    options = {"progress": False, **options}
    return _require_pass(calibrate(model, data, alpha=alpha, seed=seed, **options))


def _require_pass[R: (Report, Calibration)](report: R) -> R:
    __tracebackhide__ = True
    if report.verdict != "pass":
        raise AssertionError(str(report))
    return report
