"""The public functions that take a model. Each converts it to a `Problem` and delegates."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from truepost.core.budget import Budget, use_budget
from truepost.core.findings import Finding
from truepost.core.parallel import limit_cores
from truepost.core.progress import show_activity
from truepost.core.types import Seed
from truepost.core.validation import normalize_seed, validate_alpha, validate_work_budget
from truepost.distributions.posterior import Posterior
from truepost.errors import InputError
from truepost.lint_findings import explain_errors
from truepost.problem import Model, create_problem
from truepost.references import REFERENCE_ACTIVITY, solve_exactly, solve_problem

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree

    from truepost.runner import UserSampler
    from truepost.verdict import Report
    from truepost.verdict.selection import VarNames


def exact(model: Model, data: Any = None, *, progress: bool | None = None) -> Posterior:
    """The posterior in closed form or by quadrature, or the reference of a textbook model.

    Raises:
        NoExactPosterior: Naming the variable and the term that prevent a derivation.
    """
    with show_activity(REFERENCE_ACTIVITY, progress):
        return solve_problem(create_problem(model, data), None, [solve_exactly])


def find_reference(
    model: Model,
    data: Any = None,
    *,
    seed: Seed = None,
    work_budget: float | None = None,
    progress: bool | None = None,
) -> Posterior:
    """The posterior by the most accurate method that applies, which may be Monte Carlo.

    Its `method` and `error` say how it was found and how accurate it is. `work_budget` limits the
    search, in nominal seconds; by default only each method's own limits apply.

    Raises:
        NoExactPosterior: With the reason for which each method failed.
    """
    validate_work_budget(work_budget)
    budget = Budget(inf if work_budget is None else work_budget)
    with show_activity(REFERENCE_ACTIVITY, progress), use_budget(budget):
        return solve_problem(create_problem(model, data), normalize_seed(seed))


def lint(model: Model) -> list[Finding]:
    """The defects that the model's graph and data show, errors first. It runs no sampler."""
    return create_problem(model).findings


def reparameterize(model: Model, data: Any = None, *, verbose: bool = True) -> pm.Model:
    """A new `pm.Model` with the same posterior, in the form that NUTS samples best.

    It centers or non-centers hierarchical variables to suit the data, and sums out finite discrete
    ones. Every variable of `model` remains, as a free variable or a Deterministic. The result's
    `reparameterization` attribute lists the changes, which are printed if `verbose`.
    """
    from truepost.reparameterization.planning import reparameterize_model

    with show_activity("Reparameterizing", None if verbose else False):
        result = reparameterize_model(create_problem(model, data).pymc_model)
    if verbose:
        print(result.reparameterization)
    return result


def sample(
    model: Model,
    data: Any = None,
    *,
    draws: int | None = None,
    chains: int | None = None,
    tune: int | None = None,
    target_accept: float | None = None,
    cores: int | None = None,
    seed: Seed = None,
    progress: bool | None = None,
) -> DataTree:
    """MCMC draws from the model as it is written; by default four chains of 1,000.

    One seed gives one result, on any number of cores. Progress is shown in a terminal or a
    notebook, unless `progress` says otherwise.
    """
    from truepost.runner import ChainRunner

    runner = ChainRunner(
        create_problem(model, data),
        None,
        draws=draws,
        chains=chains,
        tune=tune,
        target_accept=target_accept,
        cores=cores,
        progress=progress,
    )
    with explain_errors(runner.problem), limit_cores(cores):
        return runner.run(normalize_seed(seed)).to_datatree()


def check(
    model: Model,
    data: Any = None,
    *,
    reference: Any = None,
    var_names: VarNames = None,
    sampler: UserSampler | None = None,
    alpha: float = 0.01,
    seed: Seed = None,
    work_budget: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Report:
    """Sample the model, and test the draws against its posterior.

    A run that does not pass is followed by a confirmation run: fresh, longer chains, tested at a
    nominal level of 1 in 10,000. They pass only if they rule out the first run's discrepancy.

    Args:
        model: A `pm.Model`, a `bambi.Model` or a textbook model.
        data: A textbook model's data; by default its example.
        reference: A `Posterior` or a dict of frozen SciPy distributions, in place of the reference
            that truepost finds.
        var_names: The variables to test and show; by default all.
        sampler: A function from a `pm.Model` to draws, in place of `sample`. It receives `seed`,
            `draws` and `chains` if it names them or takes `**kwargs`.
        alpha: The significance level of the first run.
        seed: Makes the result reproducible. The report records a generated one.
        work_budget: The nominal seconds allowed for finding a reference, past which the score test
            is used. The default is 8.
        progress: Whether to show progress; by default only in a terminal or a notebook.
        options: `draws`, `chains`, `tune`, `target_accept` and `cores`, as for `sample`.
    """
    from truepost.checking import check_problem
    from truepost.runner import ChainRunner

    validate_alpha(alpha)
    validate_work_budget(work_budget)
    problem, seed = create_problem(model, data), normalize_seed(seed)
    runner = ChainRunner(problem, sampler, progress=progress, **options)
    with explain_errors(problem), limit_cores(runner.options.get("cores")):
        return check_problem(runner, reference, alpha, seed, var_names, work_budget)


def compare(
    draws: Any,
    model: Any = None,
    alpha: float = 0.01,
    *,
    data: Any = None,
    reference: Any = None,
    var_names: VarNames = None,
    seed: Seed = None,
    work_budget: float | None = None,
    progress: bool | None = None,
) -> Report:
    """Test whether draws from any sampler follow a model's posterior.

    Args:
        draws: An ArviZ DataTree, or a dict from names to arrays shaped (chain, draw, ...).
        model: A `pm.Model`, a `bambi.Model` or a textbook model, or a reference in its position.
        alpha: The false positive rate, over all quantities together.
        data: A textbook model's data; by default its example.
        reference: A `Posterior` or a dict of frozen SciPy distributions, in place of the reference
            that truepost finds.
        var_names: The variables to test and show; by default all.
        seed: For a reference that is found by Monte Carlo; by default 0.
        work_budget: The nominal seconds allowed for finding a reference, past which the score test
            is used. The default is 8.
        progress: Whether to show progress; by default only in a terminal or a notebook.
    """
    from truepost.comparison import TESTING_ACTIVITY, compare_to_problem
    from truepost.verdict import compare as compare_to_reference

    validate_alpha(alpha)
    validate_work_budget(work_budget)
    if reference is None and isinstance(model, Posterior | Mapping):
        model, reference = None, model
    if model is not None:
        seed = None if seed is None else normalize_seed(seed)
        problem = create_problem(model, data)
        chains = problem.convert_draws(draws)
        problem.validate_data(chains)
        with explain_errors(problem):
            return compare_to_problem(
                chains, problem, reference, alpha, seed, var_names, work_budget, progress
            )
    if data is not None:
        raise InputError("data is only for a textbook model, but no model was given.")
    with show_activity(TESTING_ACTIVITY, progress):
        return compare_to_reference(draws, reference, alpha, var_names)
