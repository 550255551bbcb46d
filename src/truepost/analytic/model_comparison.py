"""Comparison of models of the same data by their marginal likelihoods."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from truepost.distributions.posterior import Posterior
from truepost.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def compare_evidence(
    posteriors: Mapping[Any, Posterior], prior: Mapping[Any, float] | None = None
) -> pd.DataFrame:
    """Each model's log evidence, its log Bayes factor against the best, and its probability.

    The posteriors must come from the same data. The models are equally probable a priori,
    unless `prior` gives a weight for each. The columns `log_evidence_error` and
    `log_bayes_factor_error` follow if any log evidence is an estimate. They treat the errors of
    different models as independent.
    """
    import pandas as pd

    if not posteriors:
        raise InputError("posteriors must not be empty.")
    log_evidences = {name: posterior.log_evidence for name, posterior in posteriors.items()}
    if improper := [str(name) for name, value in log_evidences.items() if value is None]:
        raise InputError(f"An improper prior has no marginal likelihood: {', '.join(improper)}.")
    weights = np.array([1.0 if prior is None else prior.get(name, 0) for name in posteriors])
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError("prior must give every model a positive weight.")
    log_evidence = np.array(list(log_evidences.values()), dtype=float)
    columns = {
        "log_evidence": log_evidence,
        "log_bayes_factor": log_evidence - log_evidence.max(),
        "probability": scipy.special.softmax(log_evidence + np.log(weights)),
    }
    if (errors := np.array([x.log_evidence_error for x in posteriors.values()])).any():
        best = log_evidence.argmax()
        columns["log_evidence_error"] = errors
        columns["log_bayes_factor_error"] = np.hypot(errors, errors[best])
        columns["log_bayes_factor_error"][best] = 0
    return pd.DataFrame(columns, pd.Index(list(posteriors), name="model", tupleize_cols=False))
