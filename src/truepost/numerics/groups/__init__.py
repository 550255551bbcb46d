"""Many small independent integrals, repeated at each of a batch of outer points."""
