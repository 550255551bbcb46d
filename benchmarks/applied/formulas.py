"""Models written as Bambi formulas, with default priors."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from .datasets import create_rng, load_dataset


def create_model(frame: pd.DataFrame, *formulas: str, family: str = "gaussian") -> Any:
    # Importing Bambi also imports ArviZ, which would shorten the timed part of the other models.
    import bambi

    return bambi.Model(bambi.Formula(*formulas), frame, family=family)


def build_bambi_linear(scale: int = 1) -> Any:
    data = load_dataset("kidiq")
    frame = pd.DataFrame({name: data[name] for name in ("kid_score", "mom_hs", "mom_iq")})
    return create_model(frame, "kid_score ~ mom_hs + mom_iq")


def build_bambi_slopes(scale: int = 1) -> Any:
    rng = create_rng("bambi_slopes")
    subject_count = 18 * scale
    subject, days = np.indices((subject_count, 8)).reshape(2, -1)
    intercept, slope = rng.normal(250, 25, subject_count), rng.normal(10, 6, subject_count)
    reaction = rng.normal(intercept[subject] + slope[subject] * days, 28)
    frame = pd.DataFrame({"reaction": reaction, "days": days, "subject": subject.astype(str)})
    return create_model(frame, "reaction ~ days + (days | subject)")


def build_bambi_logistic_glmm(scale: int = 1) -> Any:
    rng = create_rng("bambi_logistic_glmm")
    row_count, school_count = 400 * scale, 25 * scale
    school, hours = rng.integers(school_count, size=row_count), rng.gamma(4, 1.5, row_count)
    track = rng.choice(["arts", "science", "trade"], row_count)
    eta = -2 + 0.3 * hours + 0.6 * (track == "science") + rng.normal(0, 0.8, school_count)[school]
    frame = pd.DataFrame({"hours": hours, "track": track, "school": school.astype(str)})
    frame["passed"] = rng.binomial(1, expit(eta))
    return create_model(frame, "passed ~ hours + track + (1 | school)", family="bernoulli")


def build_bambi_distributional(scale: int = 1) -> Any:
    rng = create_rng("bambi_distributional")
    x = rng.uniform(2, 9, 200 * scale)
    frame = pd.DataFrame({"x": x, "y": rng.normal(3 + 1.4 * x, np.exp(-0.8 + 0.25 * x))})
    return create_model(frame, "y ~ x", "sigma ~ x")
