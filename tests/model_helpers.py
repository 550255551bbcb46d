"""Evaluate, without compiling, a model that applies its own transform to `coordinates`."""

import numpy as np

from truepost.graph import evaluate


def evaluate_deterministics(model, z):
    """Return the model's Deterministics at the unconstrained point z."""
    values = evaluate(model.deterministics, {model["coordinates"]: z})
    return {variable.name: x for variable, x in zip(model.deterministics, values, strict=True)}


def evaluate_log_density(model, z, flatten):
    """Return the log density of `flatten(values)`, with a finite-difference Jacobian."""
    step = 1e-5
    differences = [
        flatten(evaluate_deterministics(model, z + delta))
        - flatten(evaluate_deterministics(model, z - delta))
        for delta in step * np.eye(len(z))
    ]
    (log_density,) = evaluate([model.logp()], {model.value_vars[0]: z})
    return log_density - np.linalg.slogdet(np.array(differences) / (2 * step))[1]


def assert_passes(report):
    assert report.verdict == "pass", report
    quantities = report.to_dict()["quantities"]
    assert max(quantity["r_hat"] for quantity in quantities) <= 1.01
    assert min(quantity["ess_bulk"] for quantity in quantities) >= 1000
