"""Bambi models as PyMC models, and Bambi's draws as values of their free variables.

`bambi.Model.fit` post-processes the draws of its backend model. It shifts each intercept from
centered to original predictors, drops the `_offset` variables of non-centered group effects, and
reorders dimensions. Nothing here imports Bambi.
"""
