"""Adaptive quadrature over a few scalars."""
