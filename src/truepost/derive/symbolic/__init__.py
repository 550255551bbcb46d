"""Rewrite a log density as a linear combination of basis functions, to prove its structure."""
