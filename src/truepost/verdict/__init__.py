"""From draws and a Posterior to a Report."""

from truepost.distributions.scipy_adapter import as_posterior
from truepost.verdict.comparison import compare, report_diagnostics
from truepost.verdict.diagnostics import compute_bulk_ess, compute_r_hat
from truepost.verdict.draws import as_chains
from truepost.verdict.report import Quantity, Report

__all__ = [
    "Quantity",
    "Report",
    "as_chains",
    "as_posterior",
    "compare",
    "compute_bulk_ess",
    "compute_r_hat",
    "report_diagnostics",
]
