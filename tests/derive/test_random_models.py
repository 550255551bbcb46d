"""Random models in two scalars, from parts that have rewrite rules and some that do not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, build_nodes
from scipy import special, stats

import truepost as tp

AXES = {
    "real": build_nodes(-16, 16, 500),
    "positive": build_nodes(1e-4, 3e3, 500, log=True),
    "probability": build_nodes(0, 1, 150),
}
# Each prior takes two positive numbers.
PRIORS = {
    "real": [
        (
            lambda n, a, b: pm.Normal(n, a - 4, b / 3),
            lambda x, a, b: stats.norm.logpdf(x, a - 4, b / 3),
        ),
        (
            lambda n, a, b: pm.Logistic(n, a - 4, b / 9),
            lambda x, a, b: stats.logistic.logpdf(x, a - 4, b / 9),
        ),
    ],
    "positive": [
        (lambda n, a, b: pm.Gamma(n, a, b), lambda x, a, b: stats.gamma.logpdf(x, a, 0, 1 / b)),
        (
            lambda n, a, b: pm.InverseGamma(n, a + 3, b),
            lambda x, a, b: stats.invgamma.logpdf(x, a + 3, 0, b),
        ),
        (
            lambda n, a, b: pm.Weibull(n, a, b / 3),
            lambda x, a, b: stats.weibull_min.logpdf(x, a, 0, b / 3),
        ),
    ],
    "probability": [(pm.Beta, stats.beta.logpdf)],
}
# From a scalar of one kind to a parameter of another. `m` is NumPy or PyTensor, and c is data.
LINKS = {
    ("real", "real"): [lambda x, c, m: x, lambda x, c, m: c * x - 0.4, lambda x, c, m: 1 - x],
    ("real", "positive"): [lambda x, c, m: m.exp(x / 3)],
    ("real", "probability"): [lambda x, c, m: 1 / (1 + m.exp(-c * x))],
    ("positive", "real"): [lambda x, c, m: m.log(x)],
    ("positive", "positive"): [
        lambda x, c, m: c * x,
        lambda x, c, m: 1 / x,
        lambda x, c, m: m.sqrt(x),
        lambda x, c, m: c * x**-0.5,
        lambda x, c, m: x + c,
    ],
    ("positive", "probability"): [lambda x, c, m: x / (c + x)],
    ("probability", "real"): [lambda x, c, m: c * x],
    ("probability", "positive"): [lambda x, c, m: 0.5 + x],
    ("probability", "probability"): [
        lambda x, c, m: x,
        lambda x, c, m: 1 - x,
        lambda x, c, m: m.where(c > 1, x, 1 - x),
    ],
}
JOINS = {
    "real": lambda a, b: a + b,
    "positive": lambda a, b: a * b,
    "probability": lambda a, b: a * b,
}
LIKELIHOODS = [
    (("real", "positive"), pm.Normal, stats.norm.logpdf, [0.4, -0.7, 1.1]),
    (
        ("real", "positive"),
        pm.LogNormal,
        lambda y, m, s: stats.norm.logpdf(np.log(y), m, s) - np.log(y),
        [0.4, 2.0, 1.1],
    ),
    (("positive",), pm.Poisson, stats.poisson.logpmf, [2, 0, 1]),
    (("positive",), pm.Exponential, lambda y, r: np.log(r) - r * y, [0.4, 2.0, 1.1]),
    (("probability",), pm.Bernoulli, stats.bernoulli.logpmf, [1, 0, 1]),
    (
        ("probability",),
        pm.Geometric,
        lambda y, p: np.log(p) + special.xlog1py(y - 1, -p),
        [1, 3, 2],
    ),
]


def draw_option(rng, options):
    return options[rng.integers(len(options))]


def draw_parameter(rng, target_kind, kinds):
    """A function of none, one or both of the scalars. Those of the target kind are favoured."""
    used = [
        name for name, kind in kinds.items() if rng.random() < (0.8 if kind == target_kind else 0.2)
    ]
    links = {name: draw_option(rng, LINKS[kinds[name], target_kind]) for name in used}
    c = rng.uniform(0.6, 1.5, 3)

    def parameter(scalars, m):
        parts = [link(scalars[name], c, m) for name, link in links.items()] or [c / 2]
        return JOINS[target_kind](*parts) if len(parts) == 2 else parts[0]

    return parameter


@pytest.mark.parametrize("seed", range(40))
def test_random_model_agrees_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    kinds = {name: draw_option(rng, list(AXES)) for name in ("u", "v")}
    priors = {
        name: (*draw_option(rng, PRIORS[kind]), rng.uniform(3, 5, 2))
        for name, kind in kinds.items()
    }
    selected = [draw_option(rng, LIKELIHOODS) for _ in range(2)]
    parameters = [[draw_parameter(rng, kind, kinds) for kind in each[0]] for each in selected]
    with pm.Model() as model:
        scalars = {name: declare(name, *numbers) for name, (declare, _, numbers) in priors.items()}
        for i, (_, family, _, y) in enumerate(selected):
            family(f"y{i}", *[parameter(scalars, pt) for parameter in parameters[i]], observed=y)

    def compute_log_density(**scalars):
        total = sum(
            log_prior(scalars[name], *numbers) for name, (_, log_prior, numbers) in priors.items()
        )
        columns = {name: x[:, None] for name, x in scalars.items()}
        for (_, _, log_likelihood, y), functions in zip(selected, parameters, strict=True):
            total = total + log_likelihood(np.array(y), *[p(columns, np) for p in functions]).sum(
                -1
            )
        return np.nan_to_num(total, nan=-np.inf)

    GridPosterior(
        compute_log_density, **{name: AXES[kind] for name, kind in kinds.items()}
    ).assert_matches(tp.exact(model), 1e-4)
