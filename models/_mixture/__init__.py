"""The data, EM fit, transform and reference posterior of `Mixture`."""
