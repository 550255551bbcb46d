"""The names that `truepost.analytic` exports from `truepost.numerics`."""

from truepost.numerics.importance.sampler import importance_sample
from truepost.numerics.quadrature.integral import Integral, Integrals, integrate, integrate_each

__all__ = ["Integral", "Integrals", "importance_sample", "integrate", "integrate_each"]
