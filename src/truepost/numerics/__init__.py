"""Optimization, quadrature and importance sampling, with NumPy and SciPy alone."""
