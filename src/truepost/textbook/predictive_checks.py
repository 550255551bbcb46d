"""Prior predictive checks that detect data in other units than a model's defaults assume."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array

# Bounds the false positive rate of each tail of a check, for data from the prior predictive.
SIGNIFICANCE_LEVEL = 1e-9
# With many rows any lack of fit is significant, so the RMS of the standardized residuals must also
# be outside this range. A constant fitted to the polynomial model's sine gives 3.
MIN_RMS, MAX_RMS = 0.01, 5.0
# Residuals below this fraction of the data are rounding error: the data are noise-free.
_RELATIVE_ROUNDING = 1e-12
# Enough to detect a wrong scale, and keeps the cost independent of the row count.
_MAX_ROWS = 2_000


@dataclass(frozen=True)
class PredictiveCheck:
    """A statistic that is chi-squared under the prior predictive, or stochastically smaller.

    Attributes:
        quantity: What the residuals measure, for the message.
        hyperparameters: The names of the hyperparameters that set their scale.
        sum_of_squares: Of the standardized residuals.
        is_two_sided: Whether a small value is a conflict too, which requires an exact chi-squared.
    """

    quantity: str
    hyperparameters: tuple[str, ...]
    sum_of_squares: float
    degrees_of_freedom: int
    is_two_sided: bool = False

    def describe_conflict(self) -> str | None:
        """Describe the prior-data conflict, or return None if the data are plausible."""
        if not self.degrees_of_freedom:
            return None
        rms = np.sqrt(self.sum_of_squares / self.degrees_of_freedom)
        if rms > MAX_RMS:
            p_value = scipy.special.chdtrc(self.degrees_of_freedom, self.sum_of_squares)
        elif self.is_two_sided and 0 < rms < MIN_RMS:
            p_value = scipy.special.chdtr(self.degrees_of_freedom, self.sum_of_squares)
        else:
            return None
        if p_value > SIGNIFICANCE_LEVEL:
            return None
        return f"{self.quantity} is {rms:.3g} times the expected size"


def subsample_rows(rows: Array) -> Array:
    """Select evenly spaced rows. The selection ignores their values, so the checks stay exact."""
    return rows[:: len(rows) // _MAX_ROWS + 1]


def check_linear_model(
    design: Array, response: Array, prior_names: tuple[str, ...]
) -> list[PredictiveCheck]:
    """Check `response = design @ z + noise`, where z and the noise are standard normal.

    The Mahalanobis distance of the response splits into two independent chi-squared terms: the
    least-squares residual tests `noise_var`, and the fitted values test the prior (Evans and
    Moshonov 2006, "Checking for prior-data conflict").

    Args:
        design: Shaped (row, coefficient), in units of the noise sd per prior sd.
        response: Shaped (row,), less its prior mean and in units of the noise sd.
        prior_names: The hyperparameters of the prior on the coefficients.
    """
    row_count, size = design.shape
    if not row_count:
        return []
    factor = np.linalg.qr(np.column_stack([design, response]), mode="r")
    regularized = np.linalg.qr(np.vstack([factor[:size], np.eye(size, size + 1)]), mode="r")
    rounding = _RELATIVE_ROUNDING * np.linalg.norm(response)
    prior_term, noise_term = (
        max(np.linalg.norm(triangular[size:, size]) - rounding, 0) ** 2
        for triangular in (regularized, factor)
    )
    rank = min(row_count, size)
    return [
        PredictiveCheck("their distance from the prior mean", prior_names, prior_term, rank),
        PredictiveCheck(
            "their residual sd", ("noise_var",), noise_term, row_count - rank, is_two_sided=True
        ),
    ]
