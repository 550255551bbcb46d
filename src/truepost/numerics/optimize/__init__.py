"""Local maximization, and the search for every mode of a density."""
