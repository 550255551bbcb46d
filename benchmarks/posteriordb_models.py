"""The posteriordb posteriors in the published test data, as PyMC models.

`POSTERIORS` maps each name to a function from its data to a model. A variable has the name that
posteriordb gives it, and a parameter with no stated prior is flat.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from published_data import DATA_DIRECTORY

from truepost import Posterior

type Data = dict[str, Any]
type ModelBuilder = Callable[[Data], pm.Model]

POSTERIORDB_DIRECTORY = DATA_DIRECTORY / "posteriordb"
# A representative subset, for the tests and the timings.
REPRESENTATIVE_NAMES = (
    "earnings-earn_height",
    "earnings-logearn_interaction",
    "kidiq-kidscore_momhsiq",
    "mesquite-mesquite",
    "kilpisjarvi_mod-kilpisjarvi",
    "sblrc-blr",
    "arK-arK",
    "eight_schools-eight_schools_noncentered",
    "gp_pois_regr-gp_regr",
    "garch-garch11",
)


def build_model(name: str, directory: Path = POSTERIORDB_DIRECTORY) -> pm.Model:
    columns = json.loads((directory / f"{name.partition('-')[0]}.json").read_text())
    return POSTERIORS[name]({key: np.asarray(value)[()] for key, value in columns.items()})


def compute_z_scores(
    name: str, posterior: Posterior, directory: Path = POSTERIORDB_DIRECTORY
) -> Iterator[tuple[str, float]]:
    """Yield the error of each mean and mean square, in units of the published value's MCSE."""
    summaries = json.loads((directory / "reference_summaries.json").read_text())[name]
    for moment, table in summaries.items():
        for label, value, mcse in zip(
            table["names"], table[moment], table["mcse_mean"], strict=True
        ):
            variable, _, index = label.rstrip("]").partition("[")
            flat_index = int(index or 1) - 1
            mean, sd = (
                np.ravel(x)[flat_index] for x in (posterior.mean(variable), posterior.sd(variable))
            )
            derived_value = mean if moment == "mean_value" else mean**2 + sd**2
            yield f"{moment} of {label}", (derived_value - value) / mcse


def create_regression_builder(
    get_columns: Callable[[Data], list[Any]], has_cauchy_prior: bool = False
) -> ModelBuilder:
    """Regress the first column on an intercept and the others, with flat coefficient priors."""

    def build_regression(data: Data) -> pm.Model:
        y, *predictors = get_columns(data)
        design = np.column_stack([np.ones(len(y)), *predictors])
        with pm.Model() as model:
            beta = pm.Flat("beta", shape=design.shape[1])
            sigma = pm.HalfCauchy("sigma", 2.5) if has_cauchy_prior else pm.HalfFlat("sigma")
            pm.Normal("y", design @ beta, sigma, observed=y)
        return model

    return build_regression


def add_interaction(a: Any, b: Any) -> list[Any]:
    return [a, b, a * b]


def standardize(x: Any, sd_multiple: float = 1) -> Any:
    return (x - x.mean()) / (sd_multiple * x.std(ddof=1))


def get_mesquite_columns(data: Data, *predictor_names: str) -> list[Any]:
    """Return log weight, log canopy volume, and the named predictors (logs, except `group`)."""
    area = data["diam1"] * data["diam2"]
    measures = data | {"area": area, "shape": data["diam1"] / data["diam2"]}
    predictors = [
        measures[key] if key == "group" else np.log(measures[key]) for key in predictor_names
    ]
    return [np.log(data["weight"]), np.log(area * data["canopy_height"]), *predictors]


def get_nes_columns(data: Data) -> list[Any]:
    ages = [data["age_discrete"] == age_group for age_group in (2, 3, 4)]
    leading, trailing = ("partyid7", "real_ideo", "race_adj"), ("educ1", "gender", "income")
    return [*[data[key] for key in leading], *ages, *[data[key] for key in trailing]]


def build_kilpisjarvi(data: Data) -> pm.Model:
    with pm.Model() as model:
        alpha = pm.Normal("alpha", data["pmualpha"], data["psalpha"])
        beta = pm.Normal("beta", data["pmubeta"], data["psbeta"])
        pm.Normal("y", alpha + beta * data["x"], pm.HalfFlat("sigma"), observed=data["y"])
    return model


def build_blr(data: Data) -> pm.Model:
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 10, shape=int(data["D"]))
        pm.Normal("y", data["X"] @ beta, pm.HalfNormal("sigma", 10), observed=data["y"])
    return model


def build_autoregression(data: Data) -> pm.Model:
    y, order = data["y"], int(data["K"])
    with pm.Model() as model:
        alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=order)
        mean = alpha + sum(beta[k] * y[order - k - 1 : -k - 1] for k in range(order))
        pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y[order:])
    return model


def build_eight_schools(data: Data) -> pm.Model:
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("theta_trans", 0, 1, shape=8))
        pm.Normal("y", theta, data["sigma"], observed=data["y"])
    return model


def build_gp_regression(data: Data) -> pm.Model:
    x = data["x"]
    with pm.Model() as model:
        rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
        kernel = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
        covariance = kernel + pm.HalfNormal("sigma", 1) * np.eye(len(x))
        pm.MvNormal("y", np.zeros(len(x)), covariance, observed=data["y"])
    return model


def build_gp_poisson(data: Data) -> pm.Model:
    x = data["x"]
    with pm.Model() as model:
        rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
        kernel = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
        cholesky_factor = pt.linalg.cholesky(kernel + 1e-10 * np.eye(len(x)))
        f = pm.Deterministic("f", cholesky_factor @ pm.Normal("f_tilde", 0, 1, shape=len(x)))
        pm.Poisson("k", pt.exp(f), observed=data["k"])
    return model


def build_garch(data: Data) -> pm.Model:
    y, initial_variance = data["y"], np.float64(data["sigma1"] ** 2)
    with pm.Model() as model:
        mu, alpha0 = pm.Flat("mu"), pm.HalfFlat("alpha0")
        alpha1 = pm.Uniform("alpha1", 0, 1)
        beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
        # The prior is flat on the triangle, so cancel the normalizing constant of beta1.
        pm.Potential("flat", pt.log(1 - alpha1))
        variances = pytensor.scan(
            lambda increment, previous, beta: increment + beta * previous,
            sequences=[alpha0 + alpha1 * (y[:-1] - mu) ** 2],
            outputs_info=[pt.as_tensor(initial_variance)],
            non_sequences=[beta1],
            return_updates=False,
        )
        pm.Normal("y", mu, pt.sqrt(pt.concatenate([[initial_variance], variances])), observed=y)
    return model


def build_arma(data: Data) -> pm.Model:
    y = data["y"]
    with pm.Model() as model:
        mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
        innovations = pytensor.scan(
            lambda residual, previous, theta: residual - theta * previous,
            sequences=[y - mu - phi * pt.concatenate([[mu], y[:-1]])],
            outputs_info=[pt.zeros(())],
            non_sequences=[theta],
            return_updates=False,
        )
        pm.Normal("y", y - innovations, pm.HalfCauchy("sigma", 2.5), observed=y)
    return model


MESQUITE_SIZE_COLUMNS = ("diam1", "diam2", "canopy_height", "total_height", "density")
FLAT_PRIOR_COLUMNS: dict[str, Callable[[Data], list[Any]]] = {
    "earnings-earn_height": lambda data: [data["earn"], data["height"]],
    "earnings-log10earn_height": lambda data: [np.log10(data["earn"]), data["height"]],
    "earnings-logearn_height": lambda data: [np.log(data["earn"]), data["height"]],
    "earnings-logearn_height_male": lambda data: [
        np.log(data["earn"]),
        data["height"],
        data["male"],
    ],
    "earnings-logearn_interaction": lambda data: [
        np.log(data["earn"]),
        *add_interaction(data["height"], data["male"]),
    ],
    "earnings-logearn_interaction_z": lambda data: [
        np.log(data["earn"]),
        *add_interaction(standardize(data["height"]), data["male"]),
    ],
    "earnings-logearn_logheight_male": lambda data: [
        np.log(data["earn"]),
        np.log(data["height"]),
        data["male"],
    ],
    "kidiq_with_mom_work-kidscore_interaction_c": lambda data: [
        data["kid_score"],
        *add_interaction(*[data[k] - data[k].mean() for k in ("mom_hs", "mom_iq")]),
    ],
    "kidiq_with_mom_work-kidscore_interaction_c2": lambda data: [
        data["kid_score"],
        *add_interaction(data["mom_hs"] - 0.5, data["mom_iq"] - 100),
    ],
    "kidiq_with_mom_work-kidscore_interaction_z": lambda data: [
        data["kid_score"],
        *add_interaction(standardize(data["mom_hs"], 2), standardize(data["mom_iq"], 2)),
    ],
    "kidiq_with_mom_work-kidscore_mom_work": lambda data: [
        data["kid_score"],
        *[data["mom_work"] == level for level in (2, 3, 4)],
    ],
    "mesquite-mesquite": lambda data: [
        data[key] for key in ("weight", *MESQUITE_SIZE_COLUMNS, "group")
    ],
    "mesquite-logmesquite": lambda data: [
        *[np.log(data[key]) for key in ("weight", *MESQUITE_SIZE_COLUMNS)],
        data["group"],
    ],
    "mesquite-logmesquite_logvolume": get_mesquite_columns,
    "mesquite-logmesquite_logva": lambda data: get_mesquite_columns(data, "area", "group"),
    "mesquite-logmesquite_logvas": lambda data: get_mesquite_columns(
        data, "area", "shape", "total_height", "density", "group"
    ),
    "mesquite-logmesquite_logvash": lambda data: get_mesquite_columns(
        data, "area", "shape", "total_height", "group"
    ),
    **{f"nes{year}-nes": get_nes_columns for year in range(1972, 2001, 4)},
}
CAUCHY_PRIOR_COLUMNS: dict[str, Callable[[Data], list[Any]]] = {
    "kidiq-kidscore_momhs": lambda data: [data["kid_score"], data["mom_hs"]],
    "kidiq-kidscore_momiq": lambda data: [data["kid_score"], data["mom_iq"]],
    "kidiq-kidscore_momhsiq": lambda data: [data["kid_score"], data["mom_hs"], data["mom_iq"]],
    "kidiq-kidscore_interaction": lambda data: [
        data["kid_score"],
        *add_interaction(data["mom_hs"], data["mom_iq"]),
    ],
}
POSTERIORS: dict[str, ModelBuilder] = {
    **{name: create_regression_builder(columns) for name, columns in FLAT_PRIOR_COLUMNS.items()},
    **{
        name: create_regression_builder(columns, has_cauchy_prior=True)
        for name, columns in CAUCHY_PRIOR_COLUMNS.items()
    },
    "kilpisjarvi_mod-kilpisjarvi": build_kilpisjarvi,
    "sblrc-blr": build_blr,
    "sblri-blr": build_blr,
    "arK-arK": build_autoregression,
    "eight_schools-eight_schools_noncentered": build_eight_schools,
    "gp_pois_regr-gp_regr": build_gp_regression,
    "gp_pois_regr-gp_pois_regr": build_gp_poisson,
    "garch-garch11": build_garch,
    "arma-arma11": build_arma,
}
