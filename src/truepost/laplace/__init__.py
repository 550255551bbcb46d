"""A reference for any differentiable model whose latent field is nearly Gaussian.

A Laplace approximation of the field, given a few hyperparameters, is the proposal. Importance
weights correct it, after annealing where they would degenerate.
"""

from contextlib import suppress

import numpy as np
import pymc as pm

from truepost.core.budget import Budget, use_budget
from truepost.core.labels import Labels
from truepost.core.threads import limit_blas_threads
from truepost.core.types import Seed
from truepost.derive import convert_errors
from truepost.derive.normalization import compute_log_prior_mass
from truepost.distributions.posterior import Posterior
from truepost.errors import NoExactPosterior
from truepost.graph.model_graph import ParameterizedGraph
from truepost.laplace.solver import Solution, solve_target
from truepost.laplace.target import LaplaceFailure, Target
from truepost.laplace.variables import SampledMarginals

__all__ = ["estimate_posterior"]

# The compiled log density is verified at the draws with these quantiles of the weights.
VERIFIED_QUANTILES = (1.0, 0.5, 0.02)


def estimate_posterior(model: pm.Model, seed: Seed = None) -> Posterior:
    """The posterior by importance sampling from a Laplace approximation.

    Raises:
        NoExactPosterior: The method does not apply, or a diagnostic failed.
    """
    rng = np.random.default_rng(seed)
    with convert_errors(), limit_blas_threads(), np.errstate(all="ignore"):
        target = Target(model)
        return _build_posterior(target, solve_target(target, rng))


def _build_posterior(target: Target, solution: Solution) -> Posterior:
    sample, model = solution.sample, target.model_graph.model
    draws, diagnostics = sample.draws, sample.diagnostics
    order = np.argsort(draws.weights)[np.sum(draws.weights == 0) :]
    ranks = (np.array(VERIFIED_QUANTILES) * (len(order) - 1)).astype(int)
    target.verify_log_density(draws.points[order[ranks]])
    marginals = SampledMarginals(target, sample, solution.paths)
    for rv in model.free_RVs:
        if rv.name in marginals.omitted:
            raise LaplaceFailure(f"the transform of {rv.name} cannot be evaluated")
    log_prior_mass = None
    with suppress(NoExactPosterior), use_budget(Budget()):
        log_prior_mass = compute_log_prior_mass(ParameterizedGraph(target.model_graph, (), ()))
    return Posterior(
        marginals,
        marginals.draw,
        "importance sampling",
        log_evidence=None if log_prior_mass is None else diagnostics.log_mass - log_prior_mass,
        log_evidence_error=0.0 if log_prior_mass is None else diagnostics.log_mass_error,
        error=diagnostics.error,
        effective_size=diagnostics.effective_size,
        explanation=[
            *_explain_solution(target, solution),
            *(f"{name} is omitted. {reason}" for name, reason in marginals.omitted.items()),
        ],
        labels=Labels.from_model(model),
    )


def _explain_solution(target: Target, solution: Solution) -> list[str]:
    sample, diagnostics = solution.sample, solution.sample.diagnostics
    field, hyperparameters = (
        ", ".join(dict.fromkeys(target.names[np.sort(x)]))
        for x in (target.field, target.hyperparameters)
    )
    kind = "variational Laplace" if solution.is_variational else "Laplace"
    condition = f", given {hyperparameters}" if hyperparameters else ""
    step_count = sample.schedule.step_count
    annealing = f", each annealed in {step_count} gradient steps" if step_count > 1 else ""
    count, size = len(sample.draws.points), f"effective size {diagnostics.effective_size:,.0f}"
    weighting = f"Weighted {count:,} independent draws{annealing}: {size}"
    weighting += f", Pareto k {diagnostics.pareto_k:.2f}."
    if sample.is_moved:
        weighting = f"Resampled independent draws{annealing}, and moved the copies: {size}."
    return [
        f"{field}: proposed from a {kind} approximation{condition}.",
        weighting,
        f"Verified against the model's log density at {len(VERIFIED_QUANTILES)} draws.",
    ]
