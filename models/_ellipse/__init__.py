"""The likelihood, transform and figure of the ellipse models."""
