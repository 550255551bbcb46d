"""`Posterior`, and every class of marginal distribution."""
