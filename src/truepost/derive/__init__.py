"""Derive the posterior of a PyMC model from its graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from truepost.core.budget import Budget, use_budget
from truepost.core.labels import Labels
from truepost.core.types import Seed, Values
from truepost.derive.derivation import derive_by_cost, derive_by_importance, derive_exact
from truepost.derive.families import FAMILIES, Family, Kernel
from truepost.derive.joint import JointPosterior
from truepost.derive.marginals import MarginalFinder
from truepost.derive.normalization import compute_log_prior_mass
from truepost.derive.verification import Verifier
from truepost.distributions.base import Marginal
from truepost.distributions.lazy_marginals import LazyMarginals
from truepost.distributions.posterior import Method, Posterior
from truepost.errors import InputError, NoExactPosterior
from truepost.graph.model_graph import ModelGraph

__all__ = ["FAMILIES", "Family", "Kernel", "exact", "find_posterior", "importance"]

# A posterior is labelled with the last of these that any of its solvers used.
METHODS: tuple[Method, ...] = ("closed form", "quadrature", "importance sampling")
MAX_EXPLANATION_LINES = 12


def exact(model: pm.Model) -> Posterior:
    """The posterior in closed form, or by quadrature over the few scalars that have none.

    Raises:
        ImproperPosterior: The posterior has infinite mass.
        NoExactPosterior: It could not be derived. The message names the cause.
    """
    with convert_errors():
        return _build_posterior(derive_exact(ModelGraph(model)))


def importance(model: pm.Model, seed: Seed = None) -> Posterior:
    """The posterior by importance sampling of the elements that have no closed form.

    Raises:
        NoExactPosterior: The importance weights failed their diagnostics.
    """
    rng = np.random.default_rng(seed)
    with convert_errors():
        return _build_posterior(derive_by_importance(ModelGraph(model), rng))


def find_posterior(model: pm.Model, seed: Seed = None, *, may_defer: bool = False) -> Posterior:
    """The posterior in closed form, by quadrature where that is cheap, or by importance sampling.

    The work is charged to `get_budget()`, whose `target_error` sets the accuracy.

    Raises:
        BudgetExceeded: A method that might succeed needs more work than the budget allows.
        DerivationDeferred: If `may_defer`, and a Laplace proposal is as safe and cheaper.
        ImproperPosterior: The posterior has infinite mass.
        NoExactPosterior: With the reason for which each method failed.
    """
    with convert_errors():
        return _build_posterior(derive_by_cost(ModelGraph(model), seed, may_defer))


@contextmanager
def convert_errors() -> Iterator[None]:
    """A graph can hold arbitrary code, so any failure to analyse it is a `NoExactPosterior`."""
    try:
        yield
    except NoExactPosterior, InputError:
        raise
    except Exception as error:
        raise NoExactPosterior(
            f"The model's graph could not be analysed: {type(error).__name__}: {error}"
        ) from error


@contextmanager
def _suspend_budget() -> Iterator[None]:
    with use_budget(Budget()):
        yield


class VerifiedMarginals(LazyMarginals):
    """Marginals that are found, and whose algebraic forms are verified, when first requested."""

    def __init__(
        self,
        joint: JointPosterior,
        variables: Mapping[str, Variable],
        omitted: dict[str, str],
        verifier: Verifier,
    ) -> None:
        super().__init__(variables, omitted)
        self._finder, self._variables = MarginalFinder(joint), variables
        self._verifier, self._unverified = verifier, set(variables)

    def compute_marginal(self, name: str) -> Marginal:
        if name in self._unverified:
            with convert_errors():
                self._verifier.verify_algebraic_form(name, self._variables[name])
            self._unverified.discard(name)
        return self._finder.find_marginal(self._variables[name])


# The budget limits the search. A posterior that was found is verified and normalized regardless.
@_suspend_budget()
def _build_posterior(joint: JointPosterior) -> Posterior:
    verifier, graph = Verifier(joint), joint.parameterized.graph
    variables, omitted = _collect_variables(joint, verifier)

    def draw(n: int, rng: np.random.Generator) -> Values:
        leaves = joint.draw(n, rng)
        with np.errstate(all="ignore"):
            batches = graph.build_function(list(variables.values()), leaves)(leaves)
        return {
            name: x if len(x) == n else x.repeat(n, axis=0)
            for name, x in zip(variables, batches, strict=True)
        }

    lines = [line for solver in joint.solvers for line in solver.explain()]
    lines += [conditional.explanation for conditional in joint.conditionals]
    if (excess := len(lines) - MAX_EXPLANATION_LINES) > 0:
        lines[MAX_EXPLANATION_LINES - 1 :] = [f"And {excess + 1} more such steps."]
    lines += [f"{name} is omitted. {reason}" for name, reason in omitted.items()]
    lines.append(
        f"Verified against the model's log density at {verifier.compared_count} points, "
        "tails included."
    )
    log_prior_mass = compute_log_prior_mass(joint.parameterized)
    return Posterior(
        VerifiedMarginals(joint, variables, omitted, verifier),
        draw,
        method=max([METHODS[0], *[solver.method for solver in joint.solvers]], key=METHODS.index),
        log_evidence=None if log_prior_mass is None else joint.log_mass - log_prior_mass,
        log_evidence_error=joint.log_mass_error,
        error=max((solver.error for solver in joint.solvers), default=0.0),
        effective_size=joint.effective_size,
        explanation=lines,
        labels=Labels.from_model(joint.parameterized.model_graph.model),
    )


def _collect_variables(
    joint: JointPosterior, verifier: Verifier
) -> tuple[dict[str, Variable], dict[str, str]]:
    """The free variables and verified Deterministics, and the reason for each one omitted."""
    model_graph, graph = joint.parameterized.model_graph, joint.parameterized.graph
    expressions, omitted = {rv.name: rv for rv in model_graph.free}, {}
    for deterministic in model_graph.model.deterministics:
        try:
            with convert_errors():
                graph.add_real_output(deterministic)
        except NoExactPosterior as error:
            omitted[deterministic.name] = str(error)
        else:
            expressions[deterministic.name] = deterministic
    omitted |= verifier.find_mismatches(expressions)
    for rv in model_graph.free:
        if rv.name in omitted:
            raise NoExactPosterior(f"The transform of {rv.name} failed. {omitted[rv.name]}")
    variables = {k: graph.add_expression(x) for k, x in expressions.items() if k not in omitted}
    return variables, omitted
