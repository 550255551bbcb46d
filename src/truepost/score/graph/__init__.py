"""What the score test reads from a PyMC model."""
