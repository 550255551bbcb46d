"""SciPy families for the log and the logit of a beta variable, accurate where it underflows."""

import numpy as np
from scipy import special, stats

from truepost.core.types import Array

# Below this log x, the beta CDF equals the first term of its series, x^a / (a B(a, b)).
_SERIES_LIMIT = -100.0


class _LogBeta(stats.rv_continuous):
    """log x, for x ~ Beta(a, b)."""

    def _logpdf(self, y: Array, a: Array, b: Array) -> Array:
        return a * y + special.xlogy(b - 1, -np.expm1(y)) - special.betaln(a, b)

    def _pdf(self, y: Array, a: Array, b: Array) -> Array:
        return np.exp(self._logpdf(y, a, b))

    def _cdf(self, y: Array, a: Array, b: Array) -> Array:
        series = np.exp(np.minimum(a * y - np.log(a) - special.betaln(a, b), 0))
        lower = np.where(y < _SERIES_LIMIT, series, special.betainc(a, b, np.exp(y)))
        return np.where(y < -np.log(2), lower, 1 - special.betainc(b, a, -np.expm1(y)))

    @np.errstate(divide="ignore")
    def _ppf(self, q: Array, a: Array, b: Array) -> Array:
        series, x = (np.log(q * a) + special.betaln(a, b)) / a, special.betaincinv(a, b, q)
        direct = np.where(x < 0.5, np.log(x), np.log1p(-special.betainccinv(b, a, q)))
        return np.where((series < _SERIES_LIMIT) & (x < 0.5), series, direct)

    def _stats(self, a: Array, b: Array) -> tuple[Array, Array, None, None]:
        mean, variance = (special.polygamma(n, a) - special.polygamma(n, a + b) for n in (0, 1))
        return mean, variance, None, None


class _LogitBeta(stats.rv_continuous):
    """log(x / (1 - x)), for x ~ Beta(a, b)."""

    def _logpdf(self, y: Array, a: Array, b: Array) -> Array:
        return a * special.log_expit(y) + b * special.log_expit(-y) - special.betaln(a, b)

    def _pdf(self, y: Array, a: Array, b: Array) -> Array:
        return np.exp(self._logpdf(y, a, b))

    def _cdf(self, y: Array, a: Array, b: Array) -> Array:
        first, second = np.where(y < 0, a, b), np.where(y < 0, b, a)
        tail = log_beta._cdf(special.log_expit(-np.abs(y)), first, second)
        return np.where(y < 0, tail, 1 - tail)

    def _ppf(self, q: Array, a: Array, b: Array) -> Array:
        return log_beta._ppf(q, a, b) - log_beta._ppf(1 - q, b, a)

    def _stats(self, a: Array, b: Array) -> tuple[Array, Array, None, None]:
        variance = special.polygamma(1, a) + special.polygamma(1, b)
        return special.digamma(a) - special.digamma(b), variance, None, None


log_beta, logit_beta = _LogBeta(b=0.0, name="log_beta"), _LogitBeta(name="logit_beta")
